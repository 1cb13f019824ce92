VENV ?= .venv
PYTHON := $(VENV)/bin/python
# CI names a torch release here; by default pip picks the newest.
TORCH ?= torch

.PHONY: demo test lint sanitize

$(VENV)/.installed: pyproject.toml
	test -x $(PYTHON) || python3 -m venv $(VENV)
	$(PYTHON) -m pip install --quiet "$(TORCH)"
	$(PYTHON) -m pip install --quiet --editable ".[test,lint]"
	touch $@

demo: $(VENV)/.installed
	$(PYTHON) -m cute_kernels demo

test: $(VENV)/.installed
	$(PYTHON) -m pytest -q -n auto --maxprocesses 12 --dist loadgroup -rfE

lint: $(VENV)/.installed
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy

# cuda-bindings probes the driver with calls that fail, so API errors are left out.
sanitize: $(VENV)/.installed
	for tool in memcheck racecheck synccheck; do \
		PYTORCH_NO_CUDA_MEMORY_CACHING=1 \
		compute-sanitizer --tool $$tool --report-api-errors no \
			--kernel-name kns=kernel_cutlass --error-exitcode 1 $(PYTHON) -m tests.every_kernel || exit 1; \
	done
