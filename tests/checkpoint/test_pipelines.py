"""Whole diffusers pipelines and their components, loaded back in diffusers."""

import json
import shutil

import pytest

import narrowcast as nc
from tests.checkpoint import files
from tests.checkpoint.models import run_line, torch
from tests.checkpoint.pipelines import diffusers, flux, save_pipeline


@pytest.fixture(scope="module")
def pipeline(tmp_path_factory):
    return save_pipeline(tmp_path_factory.mktemp("pipelines") / "pipeline")


def image_of(pipeline):
    return pipeline("a cat", num_inference_steps=2, output_type="pt", generator=torch.manual_seed(0)).images


def loaded(report):
    assert report["runtimes"]["diffusers"]["loads"] is True
    return run_line(report["load_lines"]["diffusers"], "pipeline")


@pytest.mark.parametrize("variant", [None, "fp16"])
def test_a_pipeline_in_fp8_loads_and_runs(pipeline, converted, variant):
    output = converted(pipeline, "fp8", runtime="diffusers", variant=variant)
    report = converted.report
    assert not list(output.glob("*.safetensors*")) and not list(output.rglob("*fp16*"))
    assert "single-file.safetensors" in report["left_out_files"]
    assert {name.split("/")[0] for name, tensor in report["tensors"].items() if tensor["action"] == "cast"} == {
        *("unet", "text_encoder")
    }
    result = loaded(report)
    name = "mid_block.attentions.0.transformer_blocks.0.attn1.to_q.weight"
    original = diffusers.UNet2DConditionModel.from_pretrained(pipeline / "unet", variant=variant).state_dict()[name]
    assert torch.equal(result.unet.state_dict()[name], original.to(torch.float8_e4m3fn).bfloat16())
    converted(output, "bf16")
    assert torch.equal(image_of(result), image_of(loaded(converted.report)))


def test_a_wide_format_converts_every_component_and_invents_no_setting(pipeline, converted):
    output = converted(pipeline, "bf16")
    assert nc.inspect(output)["formats"].keys() == {"bfloat16"}
    assert files.config_of(output / "unet") == files.config_of(pipeline / "unet")
    index = json.loads((output / "unet" / "diffusion_pytorch_model.safetensors.index.json").read_text())
    assert all((output / "unet" / name).is_file() for name in index["weight_map"].values())
    expected = diffusers.DiffusionPipeline.from_pretrained(pipeline, torch_dtype=torch.bfloat16)
    assert torch.equal(image_of(loaded(converted.report)), image_of(expected))


def test_a_text_encoder_can_have_a_scheme(pipeline, converted):
    output = converted(pipeline, "nvfp4", only="text_encoder/*_proj.weight")
    assert nc.inspect(output / "text_encoder")["layout"] == "compressed-tensors"
    result = run_line(converted.report["load_lines"]["diffusers"], "pipeline")
    converted(output, "bf16")
    assert torch.equal(image_of(result), image_of(loaded(converted.report)))


@pytest.mark.parametrize("runtime", [None, "diffusers"])
@pytest.mark.parametrize("subfolder", [None, "unet"])
def test_a_scheme_is_refused_with_what_works(tmp_path, pipeline, runtime, subfolder):
    with pytest.raises(nc.CheckpointError, match=r"diffusers would not load.*use --to e4m3 --for diffusers"):
        nc.convert(pipeline, tmp_path / "out", to="fp8_channel", runtime=runtime, subfolder=subfolder)
    assert not list(tmp_path.iterdir())


def test_a_named_layout_is_written_and_the_report_tells_the_truth(pipeline, converted):
    output = converted(pipeline, "fp8_channel", layout="compressed-tensors", subfolder="unet")
    assert converted.report["runtimes"]["diffusers"]["loads"] is False
    with pytest.raises(ValueError, match="Unknown quantization type"):
        diffusers.UNet2DConditionModel.from_pretrained(output)


@pytest.mark.parametrize("to", ["e4m3", "e5m2", "e4m3fnuz", "e5m2fnuz"])
def test_a_flux_transformer_alone(tmp_path, converted, to):
    flux().save_pretrained(tmp_path / "flux")
    output = converted(tmp_path / "flux", to, runtime="diffusers")
    assert any("timestep_embedder" in name for name in converted.report["left_wide"])
    actual = run_line(converted.report["load_lines"]["diffusers"]).state_dict()
    for name, expected in files.read(converted(output, "f32")).items():
        assert torch.equal(actual[name], torch.tensor(expected).bfloat16()), name


def test_overwriting_a_pipeline_leaves_no_stale_shard(tmp_path, pipeline, converted):
    destination = shutil.copytree(converted(pipeline, "bf16"), tmp_path / "out")
    (destination / "unet" / "notes.txt").write_text("mine")
    nc.convert(pipeline, destination, to="e4m3", variant="fp16", overwrite=True)
    expected = files.contents(converted(pipeline, "e4m3", variant="fp16"))
    assert files.contents(destination) == expected | {"unet/notes.txt": b"mine"}
