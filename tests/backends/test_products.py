"""The quick way of `linear`, alone. The careful way would put most of its faults right, and only make the call slow."""

import contextlib
import functools
import itertools
import re
from unittest import mock

import numpy as np
import pytest

import narrowcast as nc
from narrowcast._backends.cpu import linear_schedule as cpu_schedule
from narrowcast._backends.cpu.backend import CpuBackend
from narrowcast._backends.cpu.compiler import assembly, named_processor
from narrowcast._backends.cpu.printer import LlvmPrinter
from narrowcast._backends.cuda.backend import CudaBackend
from narrowcast._backends.cuda.compiler import compile_source, kernel_source
from narrowcast._backends.cuda.linear import schedule as linear_schedule
from narrowcast._backends.cuda.linear.layout import Layout
from narrowcast._backends.cuda.linear.schedule import Machine
from narrowcast._backends.cuda.linear.source import linear_source
from narrowcast._backends.cuda.target import cuda_target
from narrowcast._backends.selection import select_backend
from narrowcast._ir.types import F64
from narrowcast._ir.values import constant
from narrowcast._kernels.linear.product import Product, Sizes
from narrowcast._kernels.linear.repair import Repair
from narrowcast._lowering.pipeline import lower_kernel
from tests import oracle
from tests.api.harness import Backend, covering, only, record
from tests.api.products import DTYPES, NAMED, check_linear, check_weight
from tests.backends import cuda_model
from tests.oracle.inputs import normal
from tests.oracle.weights import OWN_BLOCKS, OWN_ELEMENTS, WITH_ZERO_POINTS, random_weight

CUTS = sorted(
    {
        cut
        for lines in (1, 4, 8, 16, 32, 64)
        for flags in itertools.product((False, True), repeat=4)
        for cut in linear_schedule._cuts(lines, *flags)
    }
)
HOPPER = Machine(90, 132, 227 * 1024, has_warpgroups=True)
MACHINES = {
    "sm_80": Machine(80, 108, 163 * 1024, has_warpgroups=False),
    "sm_89": Machine(89, 128, 99 * 1024, has_warpgroups=False),
    "sm_90a": HOPPER,
    "sm_100a": Machine(100, 148, 227 * 1024, has_warpgroups=False),
    "sm_120a": Machine(120, 170, 99 * 1024, has_warpgroups=False),
}


def product_of(scheme, dtype):
    return Product(record(oracle.get_scheme(scheme)), False, nc.get_format(dtype), None)


@contextlib.contextmanager
def without_the_careful_way(backend):
    """It gives NaN instead. The kernels are made by a back end of their own, so that no other test meets them."""

    def own_backend(library, name):
        usual = select_backend(name, library.device)
        return (
            CpuBackend(usual.processor) if isinstance(usual, CpuBackend) else CudaBackend(library.device.ordinal, True)
        )

    with contextlib.ExitStack() as stack:
        for module in ("_kernels.linear.vectors", "_backends.cuda.linear.source"):
            stack.enter_context(mock.patch(f"narrowcast.{module}.careful_sum", lambda *_: constant(np.nan, F64)))
        if backend.name.startswith("model"):
            uncached = cuda_model._product_launcher.__wrapped__
            stack.enter_context(mock.patch.object(cuda_model, "_product_launcher", functools.cache(uncached)))
        else:
            stack.enter_context(mock.patch("narrowcast._api.linear.backend_for", functools.cache(own_backend)))
        # Selecting a back end empties the caches of plans, before and after.
        stack.enter_context(Backend("fresh plans", 0, environment={"NARROWCAST_NATIVE": "1"}).selected())
        yield


@covering(
    {"cpu": 28, "cpu-haswell": 5, "cuda": 84, "model-sm_90": 7},
    scheme=(*NAMED, *oracle.FITTED),
    dtype=DTYPES,
    rows=(1, 4, 20),
)
def test_ordinary_weights_and_zeros_take_the_quick_way(backend, scheme, dtype, rows):
    values = normal((140, 600)) * np.logspace(-6, 2, 140, dtype=np.float32)[:, None]
    values[5], values[:, 128:256] = 0, -0.0
    x = normal((rows, 600), dtype, seed=1)
    x[1:2] = 0
    with without_the_careful_way(backend):
        check_linear(backend, x, oracle.quantize(values, scheme))


@only("cpu", "cuda", "model-sm_80")
def test_huge_scales_do_not_take_the_quick_way(backend):
    weight = oracle.quantize(normal((16, 128)) * np.float32(2**60), "mxfp4")
    with without_the_careful_way(backend):
        assert np.isnan(backend.call("linear", normal((1, 128)), weight)).all()


@only("cpu", "cuda", "model-sm_90")
def test_a_row_that_is_not_finite_leaves_the_others_quick(backend):
    x, weight = normal((4, 256)), random_weight("nvfp4", (16, 256))
    x[1, 7] = np.nan
    with without_the_careful_way(backend):
        check_linear(backend, x, weight)


@only("cpu", "cuda")
def test_scales_that_lie_in_columns_do_not_make_it_decode_the_weight(backend):
    x, weight = normal((1, 256)), random_weight("nvfp4", (16, 256))
    fields = vars(backend.translate(weight))
    in_columns = nc.Quantized(**fields | {"scales": backend.put(weight.scales.T.copy()).T})
    with mock.patch("narrowcast._api.linear_strips.dequantize_lifted", side_effect=AssertionError("it was decoded")):
        oracle.assert_close(backend.get(nc.linear(backend.put(x), in_columns)), oracle.linear(x, weight, None))


@covering(
    {"cuda": 2 * len(CUTS), "model-sm_90": len(CUTS)},
    cut=range(len(CUTS)),
    scheme=("nvfp4", "mxfp8", "mxfp6_e3m2", "int4_group", "int8_channel"),
    dtype=DTYPES,
    stages=(2, 3, 4),
    columns=(2048, 1504),
)
def test_every_cut(backend, cut, scheme, dtype, stages, columns):
    """Only large matrices would be given most of them."""
    if backend.name == "cuda" and backend.torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("only Hopper can run every cut")
    dtype = "bfloat16" if CUTS[cut].lines == 1 else dtype
    layout = Layout(product_of(scheme, dtype), CUTS[cut])
    if layout.shared_bytes > HOPPER.shared_bytes:
        scheme = "int8_channel"
        layout = Layout(product_of(scheme, dtype), CUTS[cut])
    layout = layout._replace(cut=layout.cut._replace(stages=min(stages, HOPPER.shared_bytes // layout.stage_bytes)))
    weight = random_weight(scheme, (layout.outputs + 3, columns))
    rows = layout.cut.lines // (1 if dtype == "bfloat16" else 2)
    with without_the_careful_way(backend), mock.patch.object(linear_schedule, "layout_for", lambda *_: layout):
        if backend.name == "cuda":
            check_weight(backend, weight, dtype, rows + 1)
        else:
            # The model is slow.
            check_linear(backend, normal((rows, 640), dtype), random_weight(scheme, (21, 640)))


@pytest.mark.parametrize("architecture", MACHINES)
def test_every_layout_fits_its_machine(architecture):
    machine = MACHINES[architecture]
    schemes = (*NAMED, *OWN_ELEMENTS, *OWN_BLOCKS, *WITH_ZERO_POINTS)
    for scheme, dtype, rows, outputs in itertools.product(schemes, DTYPES, (1, 7, 30, 10**7), (1, 4096, 150000)):
        sizes = Sizes(rows, outputs, 4096, 0)
        layout = linear_schedule.layout_for(product_of(scheme, dtype), sizes, machine)
        assert layout.shared_bytes <= machine.shared_bytes and layout.cut.stages >= 2
        assert machine.has_clusters or layout.cut.splits == 1
        assert max(layout.grid(sizes)[1:]) < 2**16


@pytest.mark.parametrize("architecture", MACHINES)
@pytest.mark.parametrize(("scheme", "dtype", "rows"), [("nvfp4", "bfloat16", 64), ("int4_group", "float16", 1)])
def test_nvrtc_makes_tensor_core_code(architecture, scheme, dtype, rows):
    pytest.importorskip("cuda.bindings.nvrtc")
    sizes, target = Sizes(rows, 4096, 4096, 2048, 256), cuda_target(architecture)
    layout = linear_schedule.layout_for(product_of(scheme, dtype), sizes, MACHINES[architecture])
    source = linear_source(layout, layout.fit(sizes, are_aligned=True), target)
    assert compile_source(source, architecture).startswith(b"\x7fELF")
    wanted = b"wgmma.mma_async" if (architecture, rows) == ("sm_90a", 64) else b"mma.sync"
    assert wanted in compile_source(source, architecture, "PTX")
    repair = lower_kernel(Repair(layout.product, is_regular=rows > 1, thread_block=256).kernel(), target)
    assert compile_source(kernel_source(repair), architecture).startswith(b"\x7fELF")


@pytest.mark.parametrize(
    ("triple", "name", "instruction"),
    [
        ("x86_64-unknown-linux-gnu", "sapphirerapids", r"vfmadd\d+ps.*zmm"),
        ("x86_64-unknown-linux-gnu", "haswell", r"vfmadd\d+ps.*ymm"),
        ("aarch64-unknown-linux-gnu", "neoverse-n1", r"fmla\s+v\d+\.4s"),
    ],
)
@pytest.mark.parametrize("scheme", ["nvfp4", "mxfp8"])
def test_llvm_makes_vector_code(triple, name, instruction, scheme):
    processor = named_processor(triple, name)
    multiply = cpu_schedule.multiply_for(product_of(scheme, "float32"), Sizes(1, 4096, 4096, 0), processor)
    source = LlvmPrinter(lower_kernel(multiply.kernel(), processor.target), processor).module("product")
    assert len(re.findall(instruction, assembly(source, processor))) >= 16
