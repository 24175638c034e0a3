# PYTHON only bootstraps uv, and runs gpu-check where there is no .venv. uv provides the interpreter of .venv.
PYTHON ?= python3
PYTHON_VERSION := $(strip $(shell cat .python-version))
BIN := .venv/bin
LOWEST ?= .venv/lowest

# A uv on PATH is unusable if it is a pyenv shim that fails here, or is inside the .venv that it would replace.
PRIVATE_UV := .uv/bin/uv
UV := $(shell uv --version > /dev/null 2>&1 && [ ! "$$(command -v uv)" -ef $(BIN)/uv ] && echo uv || echo $(PRIVATE_UV))
UV_PREREQUISITE := $(filter $(PRIVATE_UV),$(UV))
VENV_PREREQUISITE := $(shell [ -x $(BIN)/python$(PYTHON_VERSION) ] || echo create-venv)

.PHONY: demo test test-firefox test-lowest lint bench gpu-check create-venv

demo: .venv/installed
	$(BIN)/sa-yolo demo

test: .venv/installed
	$(BIN)/python -m pytest --numprocesses=2 --dist=worksteal $(ARGS)

# The page tests in an installed Firefox. From 1.65, Playwright sends a command that Firefox 157 does not implement.
test-firefox: .venv/installed
	$(UV) pip install --python $(BIN)/python --target .venv/firefox-driver "playwright==1.64.*"
	PYTHONPATH=.venv/firefox-driver $(BIN)/python -m pytest --browser=firefox tests/re*/test_page*.py $(ARGS)

# The same tests with the lowest version of each dependency that pyproject.toml allows, and the latest test tools.
test-lowest: .venv/installed
	$(UV) venv --clear --python $(BIN)/python $(LOWEST)
	$(UV) pip install --python $(LOWEST) --compile-bytecode --resolution lowest-direct --requirements pyproject.toml
	$(UV) pip install --python $(LOWEST) --compile-bytecode --editable ".[dev]"
	$(LOWEST)/bin/python -m pytest --numprocesses=2 --dist=worksteal $(ARGS)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/installed
	$(BIN)/python -m benchmarks $(ARGS)

# Installs nothing, so that it needs no network. It uses .venv if there is one.
gpu-check:
	$(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON)) -m benchmarks.gpu_check $(ARGS)

.venv/installed: pyproject.toml $(VENV_PREREQUISITE) | $(UV_PREREQUISITE)
	$(UV) pip install --python $(BIN)/python --compile-bytecode --editable ".[dev]"
	touch $@

# Replaces a .venv of another Python version. --seed adds pip, for the `pip install` commands in the docs.
create-venv: | $(UV_PREREQUISITE)
	$(UV) venv --clear --seed --python $(PYTHON_VERSION) .venv

# Outside the checkout, where a pyenv shim does not obey .python-version: pyenv may lack that version.
$(PRIVATE_UV):
	cd / && $(PYTHON) -m venv --clear "$(CURDIR)/.uv"
	.uv/bin/python -m pip install uv
