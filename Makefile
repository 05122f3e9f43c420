# Each target sets up .venv first. To use an environment of your own: make test PYTHON=python3
PYTHON ?= .venv/bin/python
SETUP := $(if $(filter .venv/bin/python,$(PYTHON)),.venv/installed)

.PHONY: demo test lint sweep gpu-check bench-offload bench-smoothquant bench-export

demo: $(SETUP)
	$(PYTHON) -m quantpass bench sentence-transformers/all-MiniLM-L6-v2 --batch 8

test: $(SETUP)
	$(PYTHON) -m pytest -q -n auto --maxprocesses 8 --dist worksteal

lint: $(SETUP)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy
	$(PYTHON) -c "import sys; from importlinter.cli import lint_imports; sys.exit(lint_imports())"

# The property tests, with many more examples and fresh seeds.
sweep: $(SETUP)
	HYPOTHESIS_PROFILE=sweep $(PYTHON) -m pytest -q -n auto --maxprocesses 8 -m "not gpu" \
		tests/test_numerics.py tests/lowering/test_exactness.py

gpu-check: $(SETUP)
	$(PYTHON) -m quantpass.tools.gpu_check --out $(or $(OUT),build)/gpu-check.md

bench-offload: $(SETUP)
	$(PYTHON) -m quantpass.tools.benchmarks.disk_offload

bench-smoothquant: $(SETUP)
	$(PYTHON) -m quantpass.tools.benchmarks.smoothquant $(or $(TEXT),$(error Give a long text as TEXT=file))

bench-export: $(SETUP)
	$(PYTHON) -m quantpass.tools.benchmarks.packages

.venv/installed: pyproject.toml
	python3 -m venv .venv
	.venv/bin/python -m pip install --quiet --editable ".[dev]"
	touch $@
