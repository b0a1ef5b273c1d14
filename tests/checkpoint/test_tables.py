"""An architecture or a runtime is added by one entry in its table, as docs/architecture.md says."""

import pytest

import narrowcast as nc
from narrowcast._checkpoint.models.architectures import table
from narrowcast._checkpoint.models.model import ModelKind
from narrowcast._checkpoint.runtimes.engines import command_line
from narrowcast._checkpoint.runtimes.records import Row, Runtime, fails, runs
from narrowcast._checkpoint.runtimes.table import RUNTIMES
from narrowcast._cli import main
from tests.checkpoint.files import weights, write


def test_a_new_architecture_names_its_own_roles_and_unquantized_layers(tmp_path, monkeypatch, converted):
    tensors = {f"layers.0.{module}.weight": weights(32, 32) for module in ("mixer", "switch", "decay")}
    source = write(tmp_path / "source", tensors, {"model_type": "toy"})

    def quantized_modules():
        converted(source, "fp8_channel")
        actions = {name.split(".")[2]: tensor["action"] for name, tensor in converted.report["tensors"].items()}
        return {module for module, action in actions.items() if action == "quantize"}

    assert quantized_modules() == {"mixer", "switch", "decay"}
    monkeypatch.setitem(table(), "toy", {"routers": [r".*\.switch"], "unquantized": ["decay"]})
    assert quantized_modules() == {"mixer"}
    assert nc.inspect(source)["tensors"]["layers.0.switch.weight"]["role"] == "router"


def test_a_new_runtime_reaches_the_option_its_help_and_the_report(monkeypatch, capsys, source, converted):
    toy = Runtime(
        name="toy",
        title="Toy",
        version="1",
        kinds=(ModelKind.TRANSFORMERS,),
        layouts=("deepseek",),
        encodings={"fp8": ("fp8_block",)},
        rows=(Row("deepseek", "fp8_block", runs(), runs()),),
        otherwise=fails("it has one kernel"),
        load_line=command_line("toy serve"),
    )
    monkeypatch.setitem(RUNTIMES, "toy", toy)
    converted(source, "fp8", runtime="toy")
    assert (converted.report["target"], converted.report["layout"]) == ("fp8_block", "deepseek")
    assert converted.report["load_lines"]["toy"].startswith("toy serve ")
    with pytest.raises(nc.CheckpointError, match=r"Toy would not load.*one kernel; use --to fp8_block.* --for toy"):
        converted(source, "nvfp4", runtime="toy")
    with pytest.raises(SystemExit):
        main(["convert", "--help"])
    assert "toy." in capsys.readouterr().out
