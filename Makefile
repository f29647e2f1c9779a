PYTHON_VERSION := $(shell cat .python-version)
PRINT_VERSION := -c 'import sys; print("%d.%d" % sys.version_info[:2])' 2>/dev/null
BIN := .venv/bin

ifndef PYTHON
PYTHON := $(shell for python in python$(PYTHON_VERSION) python3 \
	"$${PYENV_ROOT:-$$HOME/.pyenv}"/versions/$(PYTHON_VERSION)*/bin/python \
	"$$(uv python find --system $(PYTHON_VERSION) 2>/dev/null)" $(BIN)/python; do \
	if [ "$$("$$python" $(PRINT_VERSION))" = $(PYTHON_VERSION) ]; then echo "$$python"; break; fi; done)
endif

# Rebuild a .venv that is missing or belongs to another Python version.
ifneq ($(shell "$(BIN)/python" $(PRINT_VERSION) || echo missing),$(shell "$(PYTHON)" $(PRINT_VERSION)))
VENV_OPTIONS := --clear
.PHONY: .venv/.installed
endif

.PHONY: install demo test test-slow bench lint

install: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	$(if $(PYTHON),,$(error Python $(PYTHON_VERSION) not found: run `uv python install $(PYTHON_VERSION)` or `pyenv install $(PYTHON_VERSION)`, or get it from python.org))
	"$(PYTHON)" -m venv $(VENV_OPTIONS) .venv
	$(BIN)/python -m pip install --constraint constraints.txt --editable ".[client,dev]"
	touch $@

# The Flower version of earlier releases, which tests/releases runs.
.venv/release-libraries/.installed: .venv/.installed
	rm -rf $(@D)
	$(BIN)/python -m pip install --no-deps --target $(@D) flwr==1.42.0
	touch $@

demo: install
	$(BIN)/fedrt demo --out runs/demo

test: .venv/release-libraries/.installed
	OMP_NUM_THREADS=1 $(BIN)/pytest --quiet --numprocesses auto --maxprocesses 4 --dist loadfile

test-slow: .venv/release-libraries/.installed
	$(BIN)/pytest --quiet -m slow

bench: install
	$(BIN)/python benchmarks/run.py $(ONLY)

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
