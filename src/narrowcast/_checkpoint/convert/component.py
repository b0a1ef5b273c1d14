"""One model to convert: a whole source, or one component of a pipeline."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from functools import cached_property

from narrowcast._checkpoint.gguf.reading import GGUF_LAYOUT, gguf_names, read_any_checkpoint
from narrowcast._checkpoint.gguf.roles import model_of
from narrowcast._checkpoint.layouts.activations import Activations
from narrowcast._checkpoint.models.fusion import Fusion
from narrowcast._checkpoint.models.unquantized import UnquantizedLayers
from narrowcast._checkpoint.sources.source import Source
from narrowcast._checkpoint.tensors.tensor import Tensor

_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")


class Component:
    def __init__(self, prefix: str, source: Source) -> None:
        self.prefix = prefix
        """What goes before the names of its tensors and files: `unet/` in a pipeline, else nothing."""
        self.source = source
        self.checkpoint = read_any_checkpoint(source)
        self.tensors = list(self.checkpoint.tensors.values())
        self.model = model_of(source, self.checkpoint.tensors)
        self.fusion = Fusion(self.model)
        self.unquantized_layers = UnquantizedLayers(self.model)
        self.aliases = gguf_names(self.checkpoint)
        """The names that a tensor has in a GGUF source or output, which globs match too. Add any before matching."""
        self._matches: dict[str, set[str]] = {}
        self._samples: dict[tuple[str, ...], list[Tensor]] = {}

    @property
    def is_gguf(self) -> bool:
        return self.checkpoint.layout is GGUF_LAYOUT

    @cached_property
    def is_auxiliary(self) -> bool:
        """Whether it is a small component of a pipeline that narrow weights would harm, such as the VAE."""
        globs = self.model.architecture.listed("unquantized_components", "diffusers")
        return any(fnmatchcase(self.prefix.removesuffix("/"), glob) for glob in globs)

    def matching(self, glob: str) -> set[str]:
        """The tensors whose whole names match, with the prefix or without."""
        if glob not in self._matches:
            self._matches[glob] = {
                name
                for name in self.checkpoint.tensors
                if any(spelled == glob or fnmatchcase(spelled, glob) for spelled in self._spellings(name))
            }
        return self._matches[glob]

    def _spellings(self, name: str) -> set[str]:
        return {name, self.prefix + name, *self.aliases.get(name, ())}

    @cached_property
    def source_activations(self) -> dict[str, Activations]:
        """What the source declares for each of its scaled tensors."""
        layout, scaled = self.checkpoint.layout, [tensor for tensor in self.tensors if tensor.scheme]
        declared = layout.activations(self.source, scaled) if layout else []
        return {tensor.name: activations for tensor, activations in zip(scaled, declared, strict=True)}

    @cached_property
    def _alike(self) -> list[list[Tensor]]:
        """The tensors, in groups that differ only in the numbers of their layers and experts."""
        groups: dict[object, list[Tensor]] = {}
        for tensor in self.tensors:
            groups.setdefault((_NUMBER.sub("", tensor.name), tensor.shape, tensor.scheme), []).append(tensor)
        return list(groups.values())

    def sample(self, globs: Iterable[str]) -> list[Tensor]:
        """A few whole layers that stand for all, so that many ways of converting can be tried quickly."""
        key = tuple(globs)
        if key not in self._samples:
            self._samples[key] = self._sample([self.matching(glob) for glob in key])
        return self._samples[key]

    def _sample(self, matches: list[set[str]]) -> list[Tensor]:
        """Of tensors that are alike, one for each combination of globs that they match, with its fused neighbours."""
        chosen: set[str] = set()
        for group in self._alike:
            by_globs_matched = {}
            for tensor in group:
                globs_matched = tuple(tensor.name in match for match in matches)
                by_globs_matched[globs_matched] = tensor.name
            chosen.update(by_globs_matched.values())
        keys = {self.fusion.key(name) for name in chosen}
        return [tensor for tensor in self.tensors if self.fusion.key(tensor.name) in keys]
