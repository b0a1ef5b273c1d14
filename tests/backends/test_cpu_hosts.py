"""On any processor, and under any NARROWCAST_CPU, a call works or raises BackendError. LLVM would end the process."""

import platform

import llvmlite.binding as llvm
import pytest

import narrowcast as nc
from narrowcast._backends.cpu import threads
from narrowcast._backends.cpu.compiler import assembly, host_processor
from tests import oracle
from tests.api.harness import Backend
from tests.api.test_process import run_script
from tests.oracle.inputs import normal

on_x86 = pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="this is not an x86 processor")


def test_other_architectures_are_refused():
    others = ["riscv64", "powerpc64le", "s390x", "loongarch64", "i686", "armv7l", "aarch64_be", "arm64_32"]
    script = f"""
        import llvmlite.binding as llvm
        import narrowcast as nc

        for architecture in {others}:
            llvm.get_process_triple = lambda: architecture + "-unknown-linux-gnu"
            try:
                nc.round([1.0], "e4m3")
            except nc.BackendError as error:
                print(error)
    """
    for architecture, message in zip(others, run_script(script).splitlines(), strict=True):
        assert f"this processor is {architecture}:" in message


@pytest.mark.parametrize("triple", ["aarch64-unknown-linux-gnu", "arm64-apple-darwin23.0.0"])
def test_names_on_aarch64(triple, monkeypatch, capfd):
    monkeypatch.setattr(llvm, "get_process_triple", lambda: triple)
    for name in ("abacus", "haswell", "help"):
        with pytest.raises(nc.BackendError, match=f"NARROWCAST_CPU='{name}'"):
            host_processor(name, native=True)
    for name in ("generic", "cortex-a72", "neoverse-v2", "cortex-a9999"):
        processor = host_processor(name, native=True)
        # The exclusive load is what Armv8.0 has in place of later processors' atomic instructions.
        assert "ldaxr" in assembly(threads.source(processor), processor)
    assert not capfd.readouterr().err


@on_x86
@pytest.mark.parametrize("name", ["pentium4", "i686", "native", "help", "cortex-a72", "haswell,+avx512f", "znver9"])
def test_an_unknown_name_on_x86_is_refused(name):
    named = Backend(name, 0, environment={"NARROWCAST_CPU": name})
    with named.selected(), pytest.raises(nc.BackendError, match="NARROWCAST_CPU"):
        nc.round([1.0], "e4m3")


@on_x86
@pytest.mark.parametrize("name", ["bdver2", "btver2", "k8", "alderlake", "sapphirerapids"])
def test_a_named_processor_gets_no_instruction_that_this_one_lacks(name):
    x = normal((4, 256), "float16")
    with Backend(name, 0, environment={"NARROWCAST_CPU": name}).selected():
        try:
            q = nc.quantize(x, "mxfp6_e3m2")
        except nc.BackendError as error:
            assert "which this processor lacks" in str(error)
            return
        decoded = nc.dequantize(q, dtype="float16")
    oracle.assert_same(decoded, oracle.dequantize(oracle.quantize(x, "mxfp6_e3m2"), dtype="float16"))
