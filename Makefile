# Each target builds .venv from the pinned versions first, if that is missing or out of date.
PYTHON ?= python3
BIN := .venv/bin
ENV := .venv/.installed

.PHONY: run test test-paper lab lint docs notebook peer env
run: $(ENV)
	$(BIN)/circutils run $(ARGS)

test: $(ENV)
	$(BIN)/pytest -n 2 $(ARGS)

# The paper grid's studies, on a tiny random model of each of its architectures.
test-paper: $(ENV)
	$(BIN)/pytest -n 2 -m paper tests/notebooks/test_paper_grid.py $(ARGS)

lab: $(ENV)
	$(BIN)/jupyter lab notebooks $(ARGS)

lint: $(ENV)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The manual as a site. A warning, such as a dead link, is an error.
docs: $(ENV)
	$(BIN)/sphinx-build --quiet --fail-on-warning --conf-dir docs . site/html
	@echo "Open site/html/docs/index.html"

# Execute NOTEBOOK in place, the way it is committed.
notebook: $(ENV)
	TQDM_DISABLE=1 HF_HUB_DISABLE_PROGRESS_BARS=1 $(BIN)/jupyter nbconvert --execute --inplace --ExecutePreprocessor.record_timing=False $(NOTEBOOK)

# auto-circuit, for the edges benchmark. Its libraries are older than ours, and have no builds for Python 3.15.
PEER_PYTHON ?= python3.13
peer:
	@$(PEER_PYTHON) -c 'import sys; sys.exit(not (3, 11) <= sys.version_info < (3, 14))' || \
		{ echo "auto-circuit needs Python 3.11 to 3.13: try make peer PEER_PYTHON=python3.12"; exit 1; }
	$(PEER_PYTHON) -m venv --clear .venv-peer
	.venv-peer/bin/python -m pip install torch==2.13.0 transformer-lens==2.18.0 "pyarrow<20" "datasets<4.1" blobfile plotly ordered-set word2number
	.venv-peer/bin/python -m pip install --no-deps auto-circuit==1.0.1

env: $(ENV)

# Wheels only, so nothing is compiled. The one exception is pure Python, and has no wheel.
INSTALL := $(BIN)/python -m pip install --constraint constraints.txt --only-binary :all: --no-binary transformers-stream-generator

$(ENV): pyproject.toml constraints.txt overrides.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 15) or sys.exit("Python 3.15 or later is needed: try make PYTHON=python3.15")'
	@$(BIN)/python -c 'import sys; sys.exit(sys.version_info < (3, 15))' 2>/dev/null || $(PYTHON) -m venv --clear .venv
	$(INSTALL) --editable ".[dev]"
	$(INSTALL) --no-warn-conflicts --requirement overrides.txt
	touch $@
