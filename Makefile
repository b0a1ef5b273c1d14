PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
TO ?= nvfp4
OUT ?= out
PYTEST_OPTIONS ?=

# Many tests start a new Python. Without cached bytecode, each would take ten seconds to compile torch's source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test lint

run: .venv/installed
	.venv/bin/narrowcast convert "$(MODEL)" "$(OUT)" --to "$(TO)" --overwrite

test: lint
	.venv/bin/pytest --numprocesses auto --dist worksteal $(PYTEST_OPTIONS)

lint: .venv/tested
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	.venv/bin/mypy
	.venv/bin/lint-imports

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet --editable .
	touch $@

.venv/tested: .venv/installed
	.venv/bin/pip install --quiet --no-compile --editable '.[test]'
	touch $@
