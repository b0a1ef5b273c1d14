"""LLVM, through llvmlite."""

import functools
import re
from collections.abc import Sequence
from dataclasses import replace

import llvmlite.binding as llvm

from narrowcast._backends.cpu.memory_limits import require_room
from narrowcast._backends.cpu.target import Processor
from narrowcast._errors import BackendError

# LLVM ends the process when an allocation fails, so it is not started without this many bytes to spare.
_ROOM_TO_COMPILE = 8 * 2**20
_ROOM_PER_CHARACTER = 100

_FEATURE_PROBES = {
    # feature: a function, and an instruction that only a processor with the feature compiles it to
    "ssse3": ("<16 x i8>", "shufflevector {t} %a, {t} poison, <16 x i32> <{reverse}>", "pshufb"),
    "avx2": ("<32 x i8>", "add {t} %a, %a", r"vpaddb.*ymm"),
    "avx512bw": ("<64 x i8>", "add {t} %a, %a", r"vpaddb.*zmm"),
    "avx512vbmi": ("<64 x i8>", "shufflevector {t} %a, {t} poison, <64 x i32> <{reverse}>", "vpermb"),
    "fma": ("float", "call {t} @llvm.fma.f32({t} %a, {t} %a, {t} %a)", "vfmadd[123]"),
    "f16c": ("half", "fadd {t} %a, %a", "vcvtph2ps|vaddsh"),
}


@functools.cache
def _initialise() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()


def _target_machine(triple: str, name: str, features: str) -> llvm.TargetMachine:
    _initialise()
    require_room(_ROOM_TO_COMPILE, "compile a kernel")
    return llvm.Target.from_triple(triple).create_target_machine(cpu=name, features=features, opt=2, jit=True)


def assembly(source: str, processor: Processor) -> str:
    machine = _target_machine(processor.triple, processor.name, processor.feature_text)
    return str(machine.emit_assembly(llvm.parse_assembly(source)))


def named_processor(triple: str, name: str, native: bool = True) -> Processor:
    """llvmlite cannot list a processor's features, so this looks at the instructions that it is given."""
    if not triple.startswith("x86_64"):
        return Processor(triple, name, frozenset({"neon"} if re.match("aarch64|arm64", triple) else ()), native=native)
    if not re.fullmatch(_X86_NAMES, name):
        raise BackendError(
            f"NARROWCAST_CPU={name!r} is not LLVM's name for a 64-bit x86 processor; try haswell or x86-64-v2"
        )
    features = set()
    for feature, (type, body, instruction) in _FEATURE_PROBES.items():
        lanes = int(type[1:3]) if type.startswith("<") else 0
        body = body.format(t=type, reverse=", ".join(f"i32 {lane * 7 % lanes}" for lane in range(lanes)))
        source = "declare float @llvm.fma.f32(float, float, float)\n"
        source += f"define {type} @probe({type} %a) {{\n%b = {body}\nret {type} %b\n}}"
        if re.search(instruction, assembly(source, Processor(triple, name, frozenset()))):
            features.add(feature)
    return Processor(triple, name, frozenset(features), native=native)


# LLVM ends the process when it meets a name that it does not know, so names are checked first.
_X86_NAMES = (
    r"x86-64(-v[234])?|core2|penryn|nehalem|corei7|westmere|(sandy|ivy)bridge|core-avx2|haswell|broadwell|skylake(-avx512)?"
    r"|(cascade|cooper|cannon|tiger|rocket|alder|raptor|meteor|arrow|lunar)lake|icelake-(client|server)"
    r"|(sapphire|emerald|granite)rapids|sierraforest|silvermont|goldmont|tremont|k8|amdfam10|b[dt]ver[12]|znver[1-5]"
)
_AARCH64_NAMES = (
    r"generic|(apple|cortex|exynos|fujitsu|neoverse|oryon)-[a-z0-9-]+|(ampere|thunderx|tsv)[a-z0-9]*"
    r"|a64fx|carmel|cobalt-100|cyclone|falkor|gb10|grace|kryo|olympus|saphira"
)


def host_processor(name: str | None, native: bool) -> Processor:
    """This machine's processor, or a lesser one by name."""
    _initialise()
    triple = llvm.get_process_triple()
    architecture = triple.partition("-")[0]
    if architecture in ("x86_64", "x86_64h"):
        return _x86_host(triple, name, native)
    if architecture in ("aarch64", "arm64", "arm64e"):
        return _aarch64_host(triple, name, native)
    # The thread pool sets the floating-point mode with instructions that only those two have.
    raise BackendError(
        f"the CPU back end runs on x86-64 and AArch64, and this processor is {architecture}: "
        "use a 64-bit Python on one of those, or arrays on a CUDA device"
    )


def _aarch64_host(triple: str, name: str | None, native: bool) -> Processor:
    if name is None:
        return named_processor(triple, llvm.get_host_cpu_name(), native)
    if not re.fullmatch(_AARCH64_NAMES, name):
        raise BackendError(f"NARROWCAST_CPU={name!r} is not LLVM's name for an AArch64 processor; try generic")
    # LLVM cannot list this processor's features on every system, so only the base instructions are sure to run.
    return named_processor(triple, "generic", native)


def _x86_host(triple: str, name: str | None, native: bool) -> Processor:
    found = llvm.get_host_cpu_features()
    features = frozenset(key for key in found if found[key])
    if name is None:
        return Processor(triple, llvm.get_host_cpu_name(), features, found.flatten(), native)
    lesser = named_processor(triple, name, native)
    if missing := lesser.features - features:
        raise BackendError(
            f"NARROWCAST_CPU={name} needs {', '.join(sorted(missing))}, which this processor lacks; name a lesser one"
        )
    # The probes cover only what our own code asks for. LLVM would use the rest too, such as Bulldozer's XOP.
    return replace(lesser, feature_text=",".join(f"-{key}" for key in sorted(found) if not found[key]))


class Compiler:
    """Compiles modules into this process. Their code lives as long as the process does."""

    def __init__(self, processor: Processor) -> None:
        machine = _target_machine(processor.triple, processor.name, processor.feature_text)
        self._triple = processor.triple
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
        # Worker threads may still be in this code while the interpreter shuts down.
        self._engine._dispose = lambda: None

    def addresses(self, source: str, names: Sequence[str]) -> list[int]:
        require_room(_ROOM_TO_COMPILE + _ROOM_PER_CHARACTER * len(source), "compile a kernel")
        module = llvm.parse_assembly(source)
        module.triple = self._triple
        module.verify()
        self._engine.add_module(module)
        self._engine.finalize_object()
        found = [self._engine.get_function_address(name) for name in names]
        # The machine code stays. The IR is several times its size.
        self._engine.remove_module(module)
        return found
