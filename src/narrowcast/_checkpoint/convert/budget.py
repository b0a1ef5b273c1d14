"""`--bits`: which layers may be raised to which wider schemes, and which of those raises the bits go to."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import chain
from typing import NamedTuple, TypeAlias

from narrowcast._checkpoint.convert.calibration_options import Findings
from narrowcast._checkpoint.convert.job import Job
from narrowcast._checkpoint.convert.request import Request
from narrowcast._checkpoint.convert.transfer import Transfer
from narrowcast._checkpoint.models.model import Role
from narrowcast._errors import CheckpointError
from narrowcast._spec.formats import IntFormat, is_whole_integer
from narrowcast._spec.schemes import SCHEMES, FittedScheme, Scheme, is_nested

Replan: TypeAlias = Callable[[Request], Job]

_GGUF_LADDER = ("q3_k", "q4_k", "q5_k", "q6_k", "q8_0")
_INTEGER_BITS = (3, 4, 5, 6, 8)
_WIDER_FLOATS = ("mxfp6_e2m3", "fp8_channel", "mxfp8")


class Option(NamedTuple):
    """One way to store a layer: all the tensors that a runtime fuses or stacks."""

    scheme: Scheme | None
    """None for what `--to` gives it."""
    transfers: list[Transfer]

    @property
    def nbytes(self) -> int:
        return sum(transfer.output.nbytes for transfer in self.transfers)


class Budget:
    def __init__(self, job: Job, bits: float, replan: Replan) -> None:
        """Raises CheckpointError unless raising layers can bring the job to so many bits."""
        self._job, self._replan = job, replan
        self.layers = [[Option(None, transfers)] for transfers in _raisable_layers(job)]
        """Each layer's options, from the smallest up."""
        for scheme, trial in self._usable_schemes():
            self._add_options(scheme, trial)
        nbytes, values = _scaled_size(job)
        self._spare_bytes = bits * values / 8 - nbytes
        most_bytes = nbytes + sum(options[-1].nbytes - options[0].nbytes for options in self.layers)
        if self._spare_bytes < 0:
            raise CheckpointError(
                f"--to {job.target} alone takes {average_bits(job):.3f} bits a weight, and --bits {bits:g} is less"
            )
        if most_bytes == nbytes:
            raise CheckpointError(
                f"--bits finds no wider scheme that loads beside {job.target} in the {job.layout} layout: "
                "use --calibrate alone, or another --layout or --for"
            )
        if bits * values / 8 > most_bytes:
            raise CheckpointError(
                f"with every layer raised, --to {job.target} takes {8 * most_bytes / values:.3f} bits a weight, "
                f"and --bits {bits:g} is more"
            )

    def _usable_schemes(self) -> list[tuple[Scheme, Job]]:
        """One for each width, with the job that raises all layers to it. No others keep more runtimes."""
        names = [[transfer.source.name for transfer in options[0].transfers] for options in self.layers]
        tried = []
        for scheme in _wider_schemes(self._job) if names else ():
            # Some runtimes load each scheme alone, and not a mix.
            mixed, whole = self._trial(names[0], scheme), self._trial(list(chain(*names)), scheme)
            if mixed and whole:
                tried.append((scheme, whole, self._assurances(mixed) & self._assurances(whole)))
        best = max((kept for _, _, kept in tried), key=len, default=set())
        by_width: dict[int, tuple[Scheme, Job]] = {}
        for scheme, whole, kept in tried:
            if kept >= best and (kept or not self._assurances(self._job)):
                by_width.setdefault(scheme.element.bits, (scheme, whole))
        return list(by_width.values())

    def _assurances(self, trial: Job) -> set[tuple[str, str]]:
        """What can still be said of the runtimes that load the unraised job."""
        runtime, verdicts = self._job.request.runtime, self._job.verdicts
        names = [runtime.name] if runtime else [name for name, verdict in verdicts.items() if verdict.loads]
        possible = {(name, "may load") for name in names if trial.verdicts[name].loads is not False}
        return possible | {(name, "loads") for name in names if trial.verdicts[name].loads}

    def _trial(self, names: list[str], scheme: Scheme) -> Job | None:
        """The job with these tensors raised, unless that is refused or changes its layout."""
        try:
            trial = self._replan(replace(self._job.request, findings=Findings(raised=dict.fromkeys(names, scheme))))
        except ValueError:
            return None
        return trial if trial.layout == self._job.layout else None

    def _add_options(self, scheme: Scheme, trial: Job) -> None:
        planned = trial.plans[0].quantized
        for options in self.layers:
            names = [transfer.source.name for transfer in options[0].transfers]
            if all(name in planned for name in names):
                option = Option(scheme, [planned[name] for name in names])
                if option.nbytes > options[-1].nbytes:
                    options.append(option)

    def spend(self, cost_of: Callable[[Transfer], float]) -> list[Option]:
        """Each layer's option. Again and again, it takes the raise that fits and saves most cost for each byte."""
        costs = [[sum(map(cost_of, option.transfers)) for option in options] for options in self.layers]
        sizes = [[option.nbytes for option in options] for options in self.layers]
        chosen, spare = [0] * len(self.layers), self._spare_bytes
        while True:
            raises = [
                ((costs[layer][now] - costs[layer][wider]) / extra, -extra, layer, wider)
                for layer, now in enumerate(chosen)
                for wider in range(now + 1, len(sizes[layer]))
                if (extra := sizes[layer][wider] - sizes[layer][now]) <= spare
            ]
            if not raises:
                return [options[index] for options, index in zip(self.layers, chosen, strict=True)]
            _, change, layer, wider = max(raises)
            chosen[layer], spare = wider, spare + change


def _scaled_size(job: Job) -> tuple[int, int]:
    """The bytes of the scaled tensors, and their number of values."""
    scaled = [tensor for plan in job.plans for tensor in plan.assignment.outcome.scaled]
    return sum(tensor.nbytes for tensor in scaled), sum(tensor.size for tensor in scaled)


def average_bits(job: Job) -> float:
    nbytes, values = _scaled_size(job)
    return 8 * nbytes / values


def _raisable_layers(job: Job) -> Iterator[list[Transfer]]:
    """Those that get new codes, and that no `--set` names. An embedding's cost is not measured, so it stays."""
    component, request, planned = job.plans[0].component, job.request, job.plans[0].quantized
    named = {name for glob, _ in request.overrides for name in component.matching(glob)}
    # Without --for, an engine may yet be asked to load it.
    fuses = not request.mixes and (not request.runtime or request.runtime.is_engine)
    for layer in component.fusion.layers(component.tensors, fuses=fuses):
        names = [tensor.name for tensor in layer.tensors]
        is_embedding = component.model.role(layer.tensors[0]) == Role.EMBEDDING
        if all(name in planned and name not in named for name in names) and not is_embedding:
            yield [planned[name] for name in names]


def _wider_schemes(job: Job) -> Iterator[Scheme]:
    """From the narrowest up. Of those with one width, the preferred one comes first."""
    base = job.encoding
    if job.request.mixes:
        yield from (SCHEMES[name] for name in _GGUF_LADDER)
        return
    if not isinstance(base, Scheme):
        return
    _, columns = base.block or (-1, -1)
    is_widened = is_whole_integer(base.element) and not is_nested(base) and (columns < 0 or columns % 8 == 0)
    wider = [_with_bits(base, bits) for bits in _INTEGER_BITS if is_widened]
    wider += [SCHEMES[name] for name in _WIDER_FLOATS]
    wider = [scheme for scheme in wider if scheme.element.bits > base.element.bits]
    yield from sorted(wider, key=lambda scheme: scheme.element.bits)


def _with_bits(scheme: Scheme, bits: int) -> Scheme:
    """The same kind of integer scheme, with wider codes."""
    element = IntFormat(bits, signed=scheme.element.min < 0)
    if not isinstance(scheme, FittedScheme):
        return Scheme(element, scheme.block, scheme.scale, two_level=scheme.two_level)
    zero_point = element if scheme.zero_point else None
    return FittedScheme(element, scheme.block, scheme.scale, zero_point=zero_point, offset=scheme.offset)
