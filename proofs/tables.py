"""Rewrite the generated tables of docs/runtimes.md: `python -m proofs.tables`.

They come from the converter's own table of runtimes, and from the results of `python -m proofs architectures`.
"""

import json

from narrowcast._checkpoint.convert.encodings import layouts_for
from narrowcast._checkpoint.layouts.activations import WEIGHT_ONLY, dynamic_activations
from narrowcast._checkpoint.layouts.table import WRITABLE
from narrowcast._checkpoint.models.architectures import table as architectures
from narrowcast._checkpoint.runtimes.comfyui import COMFYUI
from narrowcast._checkpoint.runtimes.mlx import MLX
from narrowcast._checkpoint.runtimes.table import CT, DIFFUSERS, RUNTIMES, TRANSFORMERS
from narrowcast._checkpoint.tensors.scheme_names import CHECKPOINT_SCHEMES
from proofs.architectures import outcomes
from proofs.commands import ROOT

PAGE = ROOT / "docs" / "runtimes.md"
RESULTS = ROOT / "proofs" / "results" / "architectures.json"

_GPUS = {"T4 (7.5)": 75, "A100, RTX 30 (8.0, 8.6)": 80, "RTX 40, H100 and later (8.9+)": 89, "AMD": None}
_BY_PREFERENCE = (("fp8_channel", "int8_channel"), ("nvfp4", "int4_group", "mxfp4"))
_ENGINES = [runtime for runtime in RUNTIMES.values() if runtime.is_engine]


def markdown(headings, rows):
    return "\n".join("| " + " | ".join(map(str, row)) + " |" for row in (headings, ["---"] * len(headings), *rows))


def _runs_on(engine, name, capability):
    """Whether dense layers and experts both run on a GPU, with the activations that `--for` would pick."""
    scheme = CHECKPOINT_SCHEMES[name]
    settings = [dynamic_activations(scheme), WEIGHT_ONLY] if scheme.element.bits == 8 else [WEIGHT_ONLY]
    for experts in (False, True):
        verdicts = (engine.verdict(CT, scheme, setting, experts=experts) for setting in settings)
        verdict = next((verdict for verdict in verdicts if verdict.loads), None)
        if not verdict or not (verdict.least_sm <= capability if capability else verdict.rocm):
            return False
    return True


def _options(runtime, encoding):
    return f"`--to {encoding} --for {runtime.name}`" if encoding else "none"


def commands():
    rows = []
    for engine in _ENGINES:
        for gpu, capability in _GPUS.items():
            encodings = [next((n for n in names if _runs_on(engine, n, capability)), None) for names in _BY_PREFERENCE]
            rows.append((engine.title, gpu, *(_options(engine, encoding) for encoding in encodings)))
    for runtime in (TRANSFORMERS, DIFFUSERS, COMFYUI):
        kinds = (kind if kind in runtime.encodings else None for kind in ("fp8", "fp4"))
        rows.append((runtime.title, "any, or a CPU", *(_options(runtime, kind) for kind in kinds)))
    rows.append((MLX.title, "Apple's, or a CPU", _options(MLX, "uint8_affine"), _options(MLX, "int4")))
    return markdown(("Runtime", "GPU", "8 bits", "4 bits"), rows)


def _cell(verdict):
    if not verdict.loads:
        return "no" if verdict.loads is False else "?"
    if not verdict.least_sm:
        return "yes"
    capability = f"{verdict.least_sm / 10:.1f}+"
    return f"{capability}, AMD" if verdict.rocm else capability


def _pair(runtime, layout, scheme, activations):
    dense, experts = (_cell(runtime.verdict(layout, scheme, activations, experts=side)) for side in (False, True))
    return dense if dense == experts else f"{dense} / {experts}"


def schemes():
    runtimes, rows = [*_ENGINES, TRANSFORMERS], []
    for layout in (name for name in WRITABLE if name not in ("narrowcast", "mlx", "comfyui")):
        for name, scheme in CHECKPOINT_SCHEMES.items():
            if layout in layouts_for(scheme):
                wanted = (WEIGHT_ONLY, dynamic_activations(scheme) or WEIGHT_ONLY)
                for activations in dict.fromkeys(WRITABLE[layout].declared(scheme, setting) for setting in wanted):
                    cells = (_pair(runtime, layout, scheme, activations) for runtime in runtimes)
                    rows.append((f"`{layout}`", f"`{name}`", activations.kind, *cells))
    return markdown(("Layout", "Scheme", "Activations", *(runtime.title for runtime in runtimes)), rows)


def versions():
    rows = []
    for runtime in RUNTIMES.values():
        basis = "run, on a CPU" if runtime.was_run else "read, not run" if runtime.version else "neither read nor run"
        count = sum(runtime.name in entry.get("runtimes", ()) for entry in architectures().values())
        rows.append((f"`{runtime.name}`", runtime.version or "", basis, count or ""))
    return markdown(("Runtime", "Version", "Its verdicts were", "Architectures on record"), rows)


def proof():
    records = json.loads(RESULTS.read_text(encoding="utf-8"))["architectures"]
    built = sum("unbuilt" not in record for record in records.values())
    headings = ("Conversion", "Match", "Said not to load", "False alarm", "Refused by `convert`", "Silent failure")
    rows = [
        (f"`{scheme}`", *(count[outcome] for outcome in outcomes.OUTCOMES))
        for scheme, count in outcomes.counts(records).items()
    ]
    return f"Of {len(records)} architectures, {built} could be built and run in bfloat16.\n\n{markdown(headings, rows)}"


def rewritten(page):
    """The page with each section between `<!-- NAME -->` and `<!-- end -->` made anew."""
    for make in (commands, schemes, versions, proof):
        before, start, rest = page.partition(f"<!-- {make.__name__} -->\n")
        page = f"{before}{start}{make()}\n{rest[rest.index('<!-- end -->') :]}"
    return page


if __name__ == "__main__":
    PAGE.write_text(rewritten(PAGE.read_text(encoding="utf-8")), encoding="utf-8", newline="\n")
