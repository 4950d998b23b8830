# `make run` and `make test` each set up all that they need in a virtual environment.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt
PROTOC := $(BIN)/python -m grpc_tools.protoc -Iproto proto/fedveil_proto/fedveil.proto

.PHONY: run test test-releases lint stubs

run: $(VENV)/.installed
	$(BIN)/fedveil run cnn

# The tests start many interpreters, each of which would compile the source anew if bytecode is not cached.
test: $(VENV)/.installed-dev
	$(BIN)/python -m compileall -q fedveil bench server client crypto proto core
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile

test-releases: $(VENV)/.installed
	$(BIN)/python .ci/mixed_releases.py

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	@fresh=$$(mktemp -d) && trap 'rm -r "$$fresh"' EXIT && \
	$(PROTOC) --python_out="$$fresh" --pyi_out="$$fresh" --grpc_python_out="$$fresh" && \
	for stub in "$$fresh"/fedveil_proto/*; do \
		cmp "$$stub" "proto/fedveil_proto/$${stub##*/}" || { echo "The stubs are stale: run 'make stubs'."; exit 1; }; \
	done

stubs: $(VENV)/.installed-dev
	$(PROTOC) --python_out=proto --pyi_out=proto --grpc_python_out=proto

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) --editable .
	touch $@

$(VENV)/.installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) --editable '.[dev]'
	touch $@ $(VENV)/.installed
