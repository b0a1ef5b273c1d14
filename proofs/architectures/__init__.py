"""Whether transformers loads what `convert` writes, for every architecture that it can build.

| File | Job |
|---|---|
| configs.py, exceptions.py | shrink an architecture's default config |
| inputs.py, building.py | make a tiny random model, and inputs that it runs on |
| running.py, checking.py | convert it, load it with the report's line, and compare |
| packed_loading.py | do the same with `narrowcast.torch.from_pretrained`, for `python -m proofs packed` |
| workers.py, examination.py | do that for each architecture, in a process of its own |
| outcomes.py | count the results, and write them |
"""

import tempfile
from pathlib import Path

from proofs.architectures import outcomes

SCHEMES = ("fp8_channel", "fp8_block", "nvfp4", "int4_group")
_FP8_OUTPUTS = dict.fromkeys(("*.o_proj.*", "*.out_proj.*", "*attention.output.*"), "fp8_channel")
CASES = {
    **{scheme: {"to": scheme} for scheme in SCHEMES},
    "picked": {"to": "fp8_block", "runtime": "transformers"},
    "mixed": {"to": "mxfp4", "overrides": _FP8_OUTPUTS | {"*.1.*.k_proj.*": "keep"}},
}
"""The options of each conversion."""


def prove(model_types=None, schemes=None, jobs=1, cache=None, results=None):
    """A tiny model of each architecture in transformers, converted, loaded with the report's line, and run."""
    # Imported here, because the other checks also run where torch and transformers are not installed.
    from proofs.architectures.examination import examine_all

    records = {}
    with tempfile.TemporaryDirectory() as scratch:
        for model_type, record in examine_all(model_types, schemes or CASES, jobs, Path(cache or scratch).resolve()):
            records[model_type] = record
            print(outcomes.progress(model_type, record), flush=True)
    if results:
        outcomes.write(records, Path(results))
    print(outcomes.summary(records))
    if failing := outcomes.failing(records):
        raise SystemExit(f"Silent failures in {', '.join(failing)}")
