# Each target installs what it needs into .venv. Choose the interpreter with `make PYTHON=...`.
VENV ?= .venv
BIN := $(VENV)/bin
# Its state-space models need none of its own dependencies, which would pin PyMC.
EXTRAS := pymc-extras==0.20.0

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
	$(if $(filter test bench,$*),$(BIN)/python -m pip install --quiet --no-deps $(EXTRAS))
	touch $@
