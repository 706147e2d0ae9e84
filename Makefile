PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet
BENCHMARKS ?= building launching encoder_rate folding downloading pacing clip_loading loading packing scale workers disk families curation

.PHONY: demo ui test lint pytest bench

demo: .venv/product.done
	$(BIN)/mm-assets demo

ui: .venv/product.done
	$(BIN)/mm-assets demo --no-build
	$(BIN)/mm-assets ui

lint: .venv/tests.done
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-logo
	$(BIN)/mypy

test: lint pytest

# Three workers for two cores, since many tests wait for a daemon or a server. tests/conftest.py orders the files.
pytest: .venv/tests.done
	MM_ASSETS_TEST_NUMPY1=$(CURDIR)/.venv/numpy1 $(BIN)/pytest -n 3 --dist loadfile --no-loadscope-reorder $(TESTS)

bench: .venv/tests.done
	failed=; for name in $(BENCHMARKS); do $(BIN)/python -m benchmarks.$$name || failed="$$failed $$name"; done; \
	test -z "$$failed" || { echo "Failed:$$failed" >&2; exit 1; }

.venv/product.done: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(PIP) -c constraints.txt -e .
	touch $@

# Trainers, Energon 5.2 and numpy 1 judge the format in the tests. They go beside the environment, not into it.
.venv/tests.done: .venv/product.done tests/oracles.txt tests/trainer_oracles.txt
	$(PIP) -c constraints.txt -e '.[dev]'
	$(PIP) --upgrade --no-deps --no-compile --target .venv/oracles -r tests/oracles.txt
	$(PIP) --upgrade --no-deps --no-compile --ignore-requires-python --target .venv/oracles/trainers -r tests/trainer_oracles.txt
	$(PIP) --upgrade --no-deps --no-compile --target .venv/numpy1 'numpy<2'
	touch $@
