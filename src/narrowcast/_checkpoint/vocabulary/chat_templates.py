"""Chat templates, in both directions. A model has one by the name "default", and may have others, as for tools."""

import re
from pathlib import Path

from narrowcast._checkpoint.vocabulary.documents import Document, check_file, is_present, read_document
from narrowcast._checkpoint.vocabulary.records import Value
from narrowcast._errors import CheckpointError

TEMPLATE = "tokenizer.chat_template"
TEMPLATE_NAMES = "tokenizer.chat_templates"
TEMPLATE_FILE = "chat_template.jinja"
DEFAULT = "default"


def template_metadata(settings: Document) -> dict[str, Value]:
    """The keys for the templates of the folder that `settings`, its tokenizer_config.json, is in."""
    templates = {re.sub("[^A-Za-z0-9]", "_", name): text for name, text in _templates(settings).items()}
    metadata: dict[str, Value] = {}
    if DEFAULT in templates:
        metadata[TEMPLATE] = templates.pop(DEFAULT)
    if templates:
        metadata[TEMPLATE_NAMES] = list(templates)
    return metadata | {f"{TEMPLATE}.{name}": text for name, text in templates.items()}


def _templates(settings: Document) -> dict[str, str]:
    """Of the three places for templates, the newest that the folder uses is the only one that counts."""
    folder = settings.file.parent
    files = {path.stem: path for path in sorted(folder.glob("additional_chat_templates/*.jinja"))}
    if is_present(folder / TEMPLATE_FILE):
        files[DEFAULT] = folder / TEMPLATE_FILE
    if files:
        return {name: _read_template(path) for name, path in files.items()}
    return _templates_in(read_document(folder / "chat_template.json")) or _templates_in(settings)


def _templates_in(document: Document) -> dict[str, str]:
    value = document.fields.get("chat_template")
    if isinstance(value, list):
        entries = document.children("chat_template")
        return {entry.require("name", str): entry.require("template", str) for entry in entries}
    if isinstance(value, dict):
        return {name: document.child("chat_template").require(name, str) for name in value}
    text = document.get("chat_template", str)
    return {DEFAULT: text} if text else {}


def _read_template(path: Path) -> str:
    check_file(path)
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise CheckpointError(f"{path} must be UTF-8 text: {error}") from None
