"""Building and checking each architecture, in a process of its own."""

import contextlib
import gc
import os
import tempfile
from pathlib import Path

import huggingface_hub.constants
import torch

import narrowcast as nc
from proofs.architectures import running, workers
from proofs.architectures.building import TinyModel, architectures, build
from proofs.architectures.checking import Checker
from proofs.architectures.outcomes import SILENT_FAILURE


def examine_all(model_types, schemes, jobs, cache):
    """Pairs of a model type and its record, as they are finished."""
    return examine_with(lambda tiny: _check(tiny, schemes), schemes, model_types, jobs, cache)


def examine_with(check, schemes, model_types, jobs, cache):
    """As `examine_all`. `check` takes a tiny model, and gives an outcome for each of `schemes`."""
    classes = architectures()
    if unknown := sorted(set(model_types or ()) - set(classes)):
        raise SystemExit(f"transformers has no language, vision-language or speech model of type {', '.join(unknown)}")
    _set_up_process()
    tiny = {name: TinyModel(cache / name) for name in model_types or classes}
    _warm_up(check)

    # Building has processes of its own, so that a crash in the check can never pass for a model that cannot be built.
    absent = [name for name in tiny if not tiny[name].is_built()]
    for name, fault in workers.each_in_a_process(lambda name: _build_fault(name, tiny[name]), absent, jobs):
        if fault:
            yield name, {"class": classes[name], "unbuilt": fault}

    built = [name for name in tiny if tiny[name].is_built()]
    for name, results in workers.each_in_a_process(lambda name: _silently(check, tiny[name]), built, jobs):
        if isinstance(results, workers.Died):
            results = {scheme: {"outcome": SILENT_FAILURE, "reason": results} for scheme in schemes}
        facts = tiny[name].facts()
        record = {"class": facts["class"], "inputs": facts["inputs"], "generates": bool(facts["generates_from"])}
        yield name, record | {"schemes": results}


def _set_up_process():
    # Some default configs name a model on the Hub. The variable is read at import, which may have happened already.
    os.environ["HF_HUB_OFFLINE"] = "1"
    huggingface_hub.constants.HF_HUB_OFFLINE = True
    # The jobs share the cores, and threads do not survive a fork.
    os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"
    torch.set_num_threads(1)
    nc.set_num_threads(1)


def _warm_up(check):
    """Import and compile once, before the forks, what every architecture needs."""
    with tempfile.TemporaryDirectory() as scratch, _silence():
        tiny = TinyModel(Path(scratch))
        build("llama", tiny)
        check(tiny)
    gc.freeze()


@contextlib.contextmanager
def _silence():
    """Hide the progress bars and warnings of thousands of loads. Some have no switch."""
    with open(os.devnull, "w") as nowhere:
        kept = os.dup(2)
        os.dup2(nowhere.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(kept, 2)
            os.close(kept)


def _build_fault(model_type, tiny):
    try:
        with _silence():
            build(model_type, tiny)
    except Exception as error:
        return running.describe(error)
    return None


def _silently(check, tiny):
    with _silence():
        return check(tiny)


def _check(tiny, schemes):
    checker = Checker(tiny)
    return {scheme: checker.check(scheme) for scheme in schemes}
