"""Opening any source: a lone file, one model's folder, or a diffusers pipeline."""

from pathlib import Path

from narrowcast._checkpoint.containers.base import Header
from narrowcast._checkpoint.containers.gguf import GgufHeader
from narrowcast._checkpoint.containers.reading import read_header
from narrowcast._checkpoint.disk.user_input import PathLike
from narrowcast._checkpoint.sources.diffusers_pipeline import Pipeline, open_pipeline
from narrowcast._checkpoint.sources.gguf_files import open_gguf, open_gguf_folder
from narrowcast._checkpoint.sources.location import Origin, locate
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
        return open_lone_file(read_header(str(place)))
    model: Source | Pipeline | None = open_pipeline(place, origin, variant)
    model = model or open_gguf_folder(place, origin, variant)
    model = model or open_folder(place, choose_weights(place, variant), origin)
    if not weights_only:
        place.fetch(model.side_files()[0])
    return model


def open_lone_file(header: Header) -> Source:
    if isinstance(header, GgufHeader):
        return open_gguf(header, Origin(local_name=Path(header.path).name))
    return open_file(header)


def by_prefix(model: Source | Pipeline) -> dict[str, Source]:
    """Each model in a source, under what goes before the names of its tensors and shards: `unet/`, or nothing."""
    if isinstance(model, Source):
        return {"": model}
    return {f"{name}/": source for name, source in model.components.items()}
