# Each target first builds what it needs in .venv. ARGS is passed on: make bench ARGS="table --peers torch".
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Compiling every module of PyTorch and JAX would slow the install, so those in use are cached as they load.
unexport PYTHONDONTWRITEBYTECODE
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --no-compile
# Installed first, so that no other package's version range chooses the build. Python 3.15 needs a later one.
TORCH ?= torch==2.13.0; python_version < "3.15"

.PHONY: demo test lint bench check-install check-platforms reference clean

demo: $(VENV)/.has-image
	$(BIN)/poolkit demo $(ARGS)

test: $(VENV)/.has-test
	$(BIN)/pytest -n 2 $(ARGS)

lint: $(VENV)/.has-test $(VENV)/.has-lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.has-bench
	$(BIN)/poolkit bench $(ARGS)

check-install:
	PYTHON=$(PYTHON) scripts/check_install.sh

check-platforms:
	scripts/check_platforms.sh $(ARGS)

reference: $(VENV)/.has-test
	$(BIN)/python scripts/build_reference.py

clean:
	rm -rf $(VENV) build dist bench-results poolkit-demo.png

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.torch: | $(BIN)/python
	$(INSTALL) '$(TORCH)'
	touch $@

$(VENV)/.has-test $(VENV)/.has-bench: $(VENV)/.torch

$(VENV)/.has-%: pyproject.toml | $(BIN)/python
	@echo "Installing poolkit[$*] in $(VENV)"
	$(INSTALL) --editable '.[$*]'
	touch $@
