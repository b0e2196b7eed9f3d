# Needs only make and Python 3.11 or newer. Each target installs what it needs into $(VENV).

PYTHON ?= python3
VENV ?= .venv
PROMPT ?= Explain in a few sentences why the sky is blue.
BIN := $(VENV)/bin

# The extras are installed without bytecode, since little of them is ever imported. Python must keep what it
# compiles of them, or each of the tests' many processes would compile it again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-gpu test-metal test-cluster lint format clean

demo: export DEMO_PROMPT = $(PROMPT)
demo: $(VENV)/.base
	$(BIN)/forerun run --temp 0 --tokens 256 -p "$$DEMO_PROMPT"
	@printf '\nTiming plain against speculative decoding on this machine (under a minute)...\n'
	$(BIN)/forerun bench spec --temp 0 --tokens 128 --repeats 1

test: $(VENV)/.test
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile $(ARGS)

# Needs a GPU. The test extra's torch must be a build for it, as PyPI's is for NVIDIA on Linux.
test-gpu: $(VENV)/.test
	$(BIN)/python -m pytest --gpu card $(ARGS)

# On MLX's default device: the GPU of a Mac, or the CPU on Linux.
test-metal: $(VENV)/.test
	$(BIN)/python -m pytest --metal $(ARGS)

# Starts Ray on this machine's loopback, and stops it again.
test-cluster: $(VENV)/.test $(VENV)/.cluster
	$(BIN)/python -m pytest tests/cluster --cluster $(ARGS)

# Type checking reads the test extra's packages too: the trainer imports torch.
lint: $(VENV)/.test $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy src
	$(BIN)/lint-imports

format: $(VENV)/.lint
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

clean:
	rm -rf .venv dist .hypothesis .import_linter_cache .mypy_cache .pytest_cache .ruff_cache

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Forerun needs Python 3.11 or newer: try make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --disable-pip-version-check --editable .
	@touch $@

$(VENV)/.test $(VENV)/.lint $(VENV)/.cluster: $(VENV)/.%: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --disable-pip-version-check --no-compile --editable '.[$*]'
	@touch $@

# The targets share one environment, so they must not install into it at the same time.
.NOTPARALLEL:
