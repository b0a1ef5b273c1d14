"""Commands, flags, choices, and the keys of --json."""

import pytest

from tests.promises import command_interface, each_release, lost, recorded


@pytest.fixture
def models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command_interface.write_models()


@each_release
def test_commands_arguments_and_flags(release):
    old, new = recorded(release, "usages"), command_interface.usages()
    assert lost(old, new) == []
    for command in old:
        for flag, kind in new[command]["flags"].items():
            assert flag in old[command]["flags"] or "required" not in kind, f"{command} now needs {flag}"


@each_release
def test_each_choice_is_still_taken(release, models):
    for template, words in recorded(release, "choices").items():
        assert command_interface.accepted(template, [*words.split(), "nonsense"]) == words.split(), template


@each_release
def test_json_keys_and_types(release, models):
    assert lost(recorded(release, "json"), command_interface.json_types()) == []
