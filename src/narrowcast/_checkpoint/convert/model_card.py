"""What makes a converted folder fit to publish: a record of where it came from, and its model card.

Neither holds a local path or a time, so that the same conversion gives the same bytes anywhere.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import yaml  # type: ignore[import-untyped, unused-ignore]

from narrowcast._checkpoint.sources.location import Origin
from narrowcast._checkpoint.sources.side_files import PROVENANCE_FILE
from narrowcast._version import __version__

_START, _END = "<!-- narrowcast: start -->", "<!-- narrowcast: end -->"
_OUR_SECTION = re.compile(rf"^{_START}\n(?:(?!^{_START}$).)*?^{_END}$\n*", re.DOTALL | re.MULTILINE)
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(?P<yaml>.*?)^---[ \t]*$\n?", re.DOTALL | re.MULTILINE)
# Cards with thousands of evaluation results reach a megabyte. PyYAML needs seconds for each.
_LONGEST_FRONT_MATTER = 2_000_000
_TEXT_IN_YAML_1_2 = re.compile(r"yes|no|on|off|\d+[:_][\d:_.]+", re.IGNORECASE)

_QUANTIZATION_TAG = re.compile(
    r"(nv|mx)?(fp[468]|u?int[2-8]|nf4)([_-].*|a\d+)?|float[468](_.*)?|e\dm\d.*|w\d+a\d+.*|[2-8]-?bits?"
    r"|quanti[sz](ed|ation)|compressed[_-]tensors|llm-?compressor|modelopt|model optimizer|narrowcast",
    re.IGNORECASE,
)
# These name other forms of the weights, which are not copied.
_OTHER_WEIGHTS_TAGS = ("onnx", "transformers.js", "openvino", "coreml", "gguf")
# The source's evaluation results, and the credit for its quantization.
_STALE_KEYS = ("model-index", "eval_results", "quantized_by")
_LICENCE_KEYS = ("license", "license_name", "license_link")


class _Loader(yaml.SafeLoader):  # type: ignore[misc, unused-ignore]
    """The Hub reads YAML 1.2, in which `no` is Norwegian and `16:9` is text. PyYAML makes them False and 969."""

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        if kind is yaml.ScalarNode and _TEXT_IN_YAML_1_2.fullmatch(value):
            return self.DEFAULT_SCALAR_TAG
        return super().resolve(kind, value, implicit)


@dataclass(frozen=True)
class CardFacts:
    encodings: Sequence[str]
    """The schemes that the output has, or its one format."""
    layout: str | None
    is_quantized: bool
    command: str
    """The command line that gives the same output, with no local path in it."""
    load_lines: Mapping[str, str]
    """For each runtime that loads the output, the line that does."""


def provenance(origin: Origin, options: Mapping[str, Any]) -> dict[str, Any]:
    """The contents of PROVENANCE_FILE."""
    return {
        "source": origin.name,
        "revision": origin.revision,
        "subfolder": origin.subfolder,
        "variant": origin.variant,
        "version": __version__,
        "options": dict(options),
    }


def model_card(source_card: bytes | None, origin: Origin, facts: CardFacts) -> bytes:
    """The source's card, with its metadata brought up to date, and a section on the conversion before its text.

    A card that is not UTF-8 cannot be edited without a risk to its text, so it stays as it is.
    """
    source_card = source_card or b""
    try:
        card = source_card.decode("utf-8-sig")
    except UnicodeDecodeError:
        return source_card
    metadata, text = _split(re.sub(r"\r\n?", "\n", card))
    _update(metadata, origin, facts)
    front_matter = yaml.safe_dump(metadata, sort_keys=False, allow_unicode=True)
    text = _OUR_SECTION.sub("", text).strip("\n")
    sections = [f"---\n{front_matter}---", _section(origin, facts), text]
    # A local source's name may hold bytes that are no text.
    return ("\n\n".join(filter(None, sections)) + "\n").encode(errors="backslashreplace")


def licence_of(card: bytes) -> dict[str, str]:
    """What a card's metadata say of the licence: any of `license`, `license_name` and `license_link`."""
    metadata, _ = _split(re.sub(r"\r\n?", "\n", card.decode("utf-8-sig", "replace")))
    return {key: metadata[key] for key in _LICENCE_KEYS if isinstance(metadata.get(key), str)}


def _split(card: str) -> tuple[dict[str, Any], str]:
    """The metadata and the text. Front matter that cannot be read becomes text, so that it is not lost."""
    match = _FRONT_MATTER.match(card)
    if not match:
        return {}, card
    text = card[match.end() :]
    if (metadata := _parsed(match["yaml"])) is not None:
        return metadata, text
    return {}, f"The source's front matter could not be read. It was:\n\n{_fenced(match['yaml'].rstrip())}\n\n{text}"


def _parsed(front_matter: str) -> dict[str, Any] | None:
    if len(front_matter) > _LONGEST_FRONT_MATTER:
        return None
    try:
        metadata = yaml.load(front_matter, _Loader) or {}
        # What is nested too deeply to write again counts as unreadable too.
        # The extra lists are a margin, since the real dump is made at another depth of the stack.
        yaml.safe_dump([[[[metadata]]]])
    except Exception:  # Besides its own errors, PyYAML lets out whatever a bad value causes in Python.
        return None
    return metadata if isinstance(metadata, dict) else None


def _update(metadata: dict[str, Any], origin: Origin, facts: CardFacts) -> None:
    for key in _STALE_KEYS:
        metadata.pop(key, None)
    # A local source has no id. Its card's base_model is that model's own parent, of which this is no quantization,
    # unless the card says so already.
    if origin.model_id:
        metadata["base_model"] = origin.model_id
    if origin.model_id or metadata.get("base_model_relation") == "quantized":
        metadata["base_model_relation"] = "quantized"
        if not facts.is_quantized:
            del metadata["base_model_relation"]
    old_tags = metadata.get("tags") or []
    if not isinstance(old_tags, list):
        old_tags = [old_tags]
    tags = [tag for tag in old_tags if not _is_stale_tag(tag)]
    # Only tags that a later conversion knows to remove: `deepseek` and `gpt-oss` name models as well as layouts.
    ours = ["quantized", *facts.encodings, facts.layout] if facts.is_quantized else []
    metadata["tags"] = tags + list(dict.fromkeys(filter(_is_quantization_tag, [*ours, "narrowcast"])))


def _is_stale_tag(tag: Any) -> bool:
    return _is_quantization_tag(tag) or tag in _OTHER_WEIGHTS_TAGS


def _is_quantization_tag(tag: Any) -> bool:
    return isinstance(tag, str) and bool(_QUANTIZATION_TAG.fullmatch(tag))


def _section(origin: Origin, facts: CardFacts) -> str:
    source = f"[{origin.model_id}](https://huggingface.co/{origin.model_id})" if origin.model_id else _code(origin.name)
    details = {"revision": origin.revision, "sub-folder": origin.subfolder, "variant": origin.variant}
    if given := [f"{label} {_code(value)}" for label, value in details.items() if value]:
        source += f" ({', '.join(given)})"
    layout = f", in the {_code(facts.layout)} layout," if facts.layout else ""
    encodings = " and ".join(map(_code, facts.encodings))
    verb = "quantized" if facts.is_quantized else "converted"
    paragraphs = [
        "## Quantization" if facts.is_quantized else "## Conversion",
        f"This is {source}, {verb} to {encodings}{layout} by narrowcast {__version__}:",
        _fenced(facts.command),
    ]
    for runtime, line in facts.load_lines.items():
        paragraphs += [f"To load it in {runtime}:", _fenced(line)]
    paragraphs.append(f"`{PROVENANCE_FILE}` records the options. Any text below, and its figures, are the source's.")
    body = "\n\n".join(paragraphs)
    # A marker inside a user's glob or file name must not end the section.
    return "\n".join([_START, body.replace(f"\n{_START}", f"\n {_START}").replace(f"\n{_END}", f"\n {_END}"), _END])


def _backticks(text: str, least: int) -> str:
    """More backticks than any run of them in the text."""
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def _fenced(text: str) -> str:
    fence = _backticks(text, 3)
    return "\n".join([fence, *text.splitlines(), fence])


def _code(text: str) -> str:
    text = " ".join(text.split())
    ticks = _backticks(text, 1)
    return f"{ticks} {text} {ticks}" if "`" in text else f"`{text}`"
