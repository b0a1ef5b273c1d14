import pytest


@pytest.fixture(scope="session")
def linear_layers():
    hub, safetensors = pytest.importorskip("huggingface_hub"), pytest.importorskip("safetensors.numpy")
    try:
        path = hub.hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "model.safetensors")
    except OSError as error:
        pytest.skip(f"SmolLM2-135M-Instruct cannot be fetched: {error}")
    layers = [tensor for name, tensor in safetensors.load_file(path).items() if name.endswith("_proj.weight")]
    assert len(layers) == 210
    return layers
