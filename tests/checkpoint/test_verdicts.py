"""What the report says of transformers, held against transformers."""

import huggingface_hub
import numpy as np
import pytest

from narrowcast._checkpoint.convert.encodings import layouts_for
from narrowcast._checkpoint.tensors.scheme_names import CHECKPOINT_SCHEMES
from tests.checkpoint.models import TOKENS, assert_line_runs, loaded, run_line, tiny, torch, transformers

pytest.importorskip("compressed_tensors")

WRITTEN = [
    (layout, to)
    for to, scheme in CHECKPOINT_SCHEMES.items()
    for layout in layouts_for(scheme)
    if layout in ("compressed-tensors", "deepseek")
]


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    tiny("untied", hidden_size=256).save_pretrained(folder / "dense")
    tiny("untied", hidden_size=192).save_pretrained(folder / "ragged")
    for kind, stacked in (("experts", False), ("stacks", True)):
        model = tiny("moe", hidden_size=256, moe_intermediate_size=256)
        model.save_pretrained(folder / kind, save_original_format=not stacked)
    return folder


def is_loaded_rightly(output, converted):
    expected = loaded(converted(output, "bf16"))[1]
    try:
        return torch.equal(loaded(output)[1], expected)
    except (RuntimeError, ValueError, AttributeError):
        return False


def assert_verdict_is_true(converted):
    report = converted.report
    if report["runtimes"]["transformers"]["loads"]:
        assert_line_runs(report, converted)
    else:
        assert not is_loaded_rightly(report["destination"], converted), report["runtimes"]["transformers"]["reason"]


@pytest.mark.parametrize("kind", ["dense", "experts"])
@pytest.mark.parametrize(("layout", "to"), WRITTEN)
def test_every_cell_of_the_table(sources, converted, kind, layout, to):
    converted(sources / kind, to, layout=layout)
    assert_verdict_is_true(converted)


@pytest.mark.parametrize(
    ("kind", "to", "options"),
    [
        *(("dense", to, {}) for to in ("e4m3", "e5m2", "e4m3fnuz", "e5m2fnuz", "e2m1")),
        ("ragged", "fp8_block", {"layout": "deepseek"}),
        ("ragged", "fp8_block", {"activations": "dynamic"}),
        *((kind, to, {"skip": "*.experts.*"}) for kind in ("experts", "stacks") for to in ("fp8_channel", "mxfp4")),
        ("experts", "fp8_channel", {"skip": "*.experts.1.*"}),
        ("experts", "fp8_channel", {"only": ["*_proj.weight", "*.gate.weight"]}),
        ("experts", "int8_channel", {"activations": "dynamic"}),
        ("dense", "int4_group", {"only": "*.weight"}),
    ],
    ids=str,
)
def test_shapes_casts_and_unusual_choices(sources, converted, kind, to, options):
    converted(sources / kind, to, **options)
    assert_verdict_is_true(converted)


@pytest.mark.parametrize("to", ["fp8_tensor", "fp8_channel", "fp8_block", "int8_channel", "mxfp8"])
def test_an_engines_output_runs_with_its_activations_rounded(sources, converted, to):
    output = converted(sources / "dense", to, runtime="vllm")
    model = run_line(converted.report["load_lines"]["transformers"])
    actual, expected = model(TOKENS)[0].float(), loaded(converted(output, "bf16"))[1].float()
    assert 0 < (actual - expected).norm() < 0.1 * expected.norm()


def test_an_embeddings_indices_are_not_taken_for_activations(sources, converted):
    converted(sources / "dense", "fp8_channel", only="*.weight", activations="dynamic")
    assert run_line(converted.report["load_lines"]["transformers"])(TOKENS)[0].isfinite().all()


def test_gpt_oss_runs_by_the_reports_line(tmp_path, converted):
    tiny("gpt-oss").save_pretrained(tmp_path / "source")
    converted(tmp_path / "source", "fp4", runtime="transformers")
    assert_line_runs(converted.report, converted)


def published(name):
    try:
        huggingface_hub.hf_hub_download(name, "config.json")
    except OSError as error:
        pytest.skip(f"cannot fetch {name}: {error}")
    return name


@pytest.mark.parametrize("to", ["fp8_channel", "nvfp4"])
@pytest.mark.parametrize(
    ("name", "auto", "inputs"),
    [
        ("openai/whisper-tiny", "AutoModelForSpeechSeq2Seq", lambda dtype: torch.ones(1, 80, 3000, dtype=dtype)),
        ("google/flan-t5-small", "AutoModelForSeq2SeqLM", lambda dtype: TOKENS),
    ],
    ids=["whisper", "t5"],
)
def test_published_encoder_decoders_generate_with_no_argument(converted, name, auto, inputs, to):
    output = converted(published(name), to)
    assert converted.report["runtimes"]["transformers"]["loads"] is True
    model = getattr(transformers, auto).from_pretrained(output)
    expected = getattr(transformers, auto).from_pretrained(converted(output, "f32"), dtype=model.dtype)
    assert torch.equal(*(each.generate(inputs(model.dtype), max_new_tokens=3) for each in (model, expected)))


@pytest.mark.parametrize("to", ["fp8_channel", "nvfp4"])
def test_a_published_sentence_encoder_encodes(converted, to):
    load = pytest.importorskip("sentence_transformers").SentenceTransformer
    output = converted(published("sentence-transformers/all-MiniLM-L6-v2"), to)
    folders = (str(output), converted.report["source"])
    actual, original = (load(folder).encode("Narrow formats save memory.") for folder in folders)
    assert 0.95 < np.dot(actual, original) < 0.99999
