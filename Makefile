PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: demo test lint docs check-install benchmark

demo: $(READY)
	$(BIN)/convexgraph demo

test: $(READY)
	$(BIN)/pytest

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p convexgraph

docs: $(READY)
	$(BIN)/mkdocs build --strict

check-install: $(READY)
	bash .ci/check-install $(BIN)/python

benchmark: $(READY)
	$(BIN)/python -m benchmarks

$(READY): requirements.txt pyproject.toml setup.cfg
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -r requirements.txt
	$(BIN)/python -m pip install --quiet --no-deps --editable .
	touch $@
