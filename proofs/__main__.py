"""Check narrowcast at a depth that the test suite has no time for. The exit status is 1 if a check fails."""

import argparse
import os

from proofs import (
    architectures,
    division,
    fences,
    headers,
    kernels,
    large,
    mutations,
    packed,
    processors,
    release,
    sweep,
    versions,
    windows,
    workload,
)
from tests import oracle
from tests.api.harness import BACKENDS

_NATIVE_AND_PORTABLE = ("cpu", "cpu-portable", "cuda", "cuda-portable")
_ON_BACKENDS = {
    sweep: _NATIVE_AND_PORTABLE,
    headers: _NATIVE_AND_PORTABLE,
    workload: _NATIVE_AND_PORTABLE,
    fences: ("cpu", "cpu-haswell", "cpu-nehalem", "cuda"),
    large: ("cpu", "cuda"),
}


def _parser():
    parser = argparse.ArgumentParser(prog="python -m proofs", description=__doc__)
    commands, made = parser.add_subparsers(required=True, metavar="CHECK"), {}
    others = processors, windows, versions, mutations, division, architectures, packed, kernels, release
    for module in (*_ON_BACKENDS, *others):
        text = module.prove.__doc__
        made[module] = commands.add_parser(module.__name__.removeprefix("proofs."), help=text, description=text)
        made[module].set_defaults(module=module)
    for module, usual in _ON_BACKENDS.items():
        text = f"from {', '.join(BACKENDS)}. Default: those of {', '.join(usual)} that are here"
        made[module].add_argument("backends", nargs="*", metavar="BACKEND", help=text)
    made[sweep].add_argument("--format", dest="formats", action="append", choices=oracle.NARROW)
    made[sweep].add_argument("--rounding", dest="roundings", action="append", choices=oracle.ROUNDINGS)
    made[processors].add_argument("--only", dest="names", action="append", choices=processors.PROCESSORS)
    made[versions].add_argument("--only", dest="ages", action="append", choices=("oldest", "newest"))
    made[versions].add_argument("--python", help="the interpreter to make the environments from")
    made[release].add_argument("commit", metavar="COMMIT")
    _add_architecture_options(made[architectures])
    _add_tiny_model_options(made[packed])
    _add_kernel_options(made[kernels])
    return parser


def _add_tiny_model_options(command):
    command.add_argument("--only", dest="model_types", action="append", metavar="MODEL_TYPE")
    command.add_argument("--jobs", type=_positive, default=1, metavar="N", help="architectures to check at once")
    command.add_argument("--cache", metavar="DIR", help="keep the tiny models here, and reuse those that are there")


def _add_architecture_options(command):
    _add_tiny_model_options(command)
    command.add_argument("--scheme", dest="schemes", action="append", choices=architectures.CASES)
    command.add_argument("--results", metavar="FILE.json", help="write every outcome and its reason")


def _add_kernel_options(command):
    command.add_argument("--against", metavar="COMMIT", help="print only what differs from that commit's kernels")
    command.add_argument("--target", dest="targets", action="append", choices=kernels.NAMES)
    command.add_argument("--case", dest="pattern", default="", metavar="TEXT", help="only cases whose name has this")
    command.add_argument("--into", type=_new_folder, metavar="DIR", help="write the kernels into a new folder")


def _new_folder(text):
    if os.path.lexists(text):
        raise argparse.ArgumentTypeError(f"{text} is there already")
    return text


def _positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def main():
    parser = _parser()
    options = vars(parser.parse_args())
    module = options.pop("module")
    if module not in _ON_BACKENDS:
        module.prove(**options)
        return
    asked = options.pop("backends")
    for name in asked or _ON_BACKENDS[module]:
        absence = BACKENDS[name].absence if name in BACKENDS else "there is no such back end"
        if absence and asked:
            parser.error(f"{name}: {absence}")
        elif absence:
            print(f"{name}: NOT RUN, as {absence}")
        else:
            with BACKENDS[name].selected():
                module.prove(BACKENDS[name], **options)


if __name__ == "__main__":
    main()
