"""Whether `narrowcast.torch.from_pretrained` runs every architecture that transformers can build."""

import tempfile
from collections import Counter
from pathlib import Path

from proofs.architectures.outcomes import SILENT_FAILURE


def prove(model_types=None, jobs=1, cache=None):
    """A tiny model of each architecture in transformers, converted, loaded with its weights packed, and run."""
    # Imported here, because the other checks also run where torch and transformers are not installed.
    from proofs.architectures.examination import examine_with
    from proofs.architectures.packed_loading import CASES, check

    counts, failing = Counter(), set()
    with tempfile.TemporaryDirectory() as scratch:
        for model_type, record in examine_with(check, CASES, model_types, jobs, Path(cache or scratch).resolve()):
            for case, result in record.get("schemes", {}).items():
                print(f"{model_type}, {case}: {': '.join(result.values())}", flush=True)
                counts[case, result["outcome"]] += 1
                if result["outcome"] == SILENT_FAILURE:
                    failing.add(model_type)
    for (case, outcome), count in sorted(counts.items()):
        print(f"{case}: {count} {outcome}")
    if failing:
        raise SystemExit(f"Failures in {', '.join(sorted(failing))}")
