"""`uint4_group` in compressed-tensors, which calls it asymmetric int4, and the default layouts of fitted schemes."""

import pytest

import narrowcast as nc
from tests.checkpoint import files
from tests.layouts.checks import assert_runs_packed


def test_transformers_loads_it(tmp_path, converted):
    from tests.checkpoint import models

    output = converted(models.saved(tmp_path / "source", "llama"), "uint4_group")
    assert [converted.report["runtimes"][name]["loads"] for name in ("vllm", "sglang", "transformers")] == [True] * 3
    models.assert_loads_as_we_decode(output, converted)
    assert_runs_packed(output, converted)


def test_experts_in_transformers(tmp_path, converted):
    from tests.checkpoint import models

    output = converted(models.saved(tmp_path / "source", "moe"), "uint4_group")
    assert converted.report["runtimes"]["transformers"]["loads"] is False
    assert_runs_packed(output, converted)
    with pytest.raises(RuntimeError, match="conversion of the weights"):
        models.assert_loads_as_we_decode(output, converted)


@pytest.mark.parametrize(
    ("scheme", "layout"),
    [
        ("uint4_group", "compressed-tensors"),
        ("uint4_affine", "mlx"),
        ("nf4", "narrowcast"),
        ("q4_0", "narrowcast"),
        ("q4_1", "narrowcast"),
        # Newer layouts hold these too, and are had only by name.
        (nc.Scheme("e5m2", None, "float32"), "narrowcast"),
        (nc.Scheme("e2m1", (1, 16), "e4m3"), "narrowcast"),
    ],
    ids=str,
)
def test_default_layouts(source, converted, scheme, layout):
    output = converted(source, scheme)
    assert converted.report["layout"] == nc.inspect(output)["layout"] == layout
    assert nc.compare(source, output)["relative_error"] == pytest.approx(converted.report["relative_error"], rel=1e-4)
    assert converted.report["relative_error"] < 0.11
    assert files.config_of(output)["quantization_config"]
