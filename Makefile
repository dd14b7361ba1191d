# Each target installs what it needs into .venv. Choose the interpreter with `make PYTHON=...`.
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint docs bench clean

demo: $(VENV)/.examples
	$(BIN)/python examples/demo.py

test: $(VENV)/.test
	$(BIN)/python -m pytest -q -n auto --maxprocesses 4

lint: $(VENV)/.lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

docs: $(VENV)/.docs
	$(BIN)/sphinx-build -q -W --keep-going docs docs/_build

bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks.speed

clean:
	rm -rf $(VENV) docs/_build docs/lessons

$(BIN)/python:
	python="$$(PYTHON='$(PYTHON)' sh scripts/find-python)" && "$$python" -m venv $(VENV)

$(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	touch $@
