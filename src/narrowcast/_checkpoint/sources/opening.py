"""Opening any source: a lone file, one model's folder, or a diffusers pipeline."""

from pathlib import Path

from narrowcast._checkpoint.disk.user_input import PathLike
from narrowcast._checkpoint.sources.diffusers_pipeline import Pipeline, open_pipeline
from narrowcast._checkpoint.sources.location import locate
from narrowcast._checkpoint.sources.source import Source, open_file, open_folder
from narrowcast._checkpoint.sources.weight_files import choose_weights


def open_model(
    src: PathLike,
    *,
    revision: str | None = None,
    subfolder: PathLike | None = None,
    variant: str | None = None,
    weights_only: bool = False,
) -> Source | Pipeline:
    """A file, a folder or a model id. With `weights_only`, the files that a conversion copies are not downloaded."""
    place, origin = locate(src, revision, subfolder, variant)
    if isinstance(place, Path):
        return open_file(place)
    model = open_pipeline(place, origin, variant) or open_folder(place, choose_weights(place, variant), origin)
    if not weights_only:
        place.fetch(model.side_files()[0])
    return model


def by_prefix(model: Source | Pipeline) -> dict[str, Source]:
    """Each model in a source, under what goes before the names of its tensors and shards: `unet/`, or nothing."""
    if isinstance(model, Source):
        return {"": model}
    return {f"{name}/": source for name, source in model.components.items()}
