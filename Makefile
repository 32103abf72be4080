PYTHON ?= python3
BIN := .venv/bin
export NO_ALBUMENTATIONS_UPDATE := 1

.PHONY: demo test lint bench

demo: .venv/.demo .venv/.compiled
	@$(BIN)/datafetch demo

test: .venv/.test .venv/.compiled
	$(BIN)/pytest -n 2 --dist worksteal
	DATAFETCH_PURE_PYTHON=1 $(BIN)/pytest -n 2 tests/values

lint: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.bench .venv/.compiled
	FLASH_DIR=.venv/flash $(BIN)/python -m benchmarks $(PARTS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.demo: setup.cfg | $(BIN)/python
	$(BIN)/pip install -e ".[demo]"
	@touch $@ .venv/.compiled

.venv/.test: setup.cfg | $(BIN)/python
	$(BIN)/pip install -e ".[test,lint]"
	@touch $@ .venv/.demo .venv/.compiled

.venv/.bench: setup.cfg | $(BIN)/python
	$(BIN)/pip install -e ".[bench]"
	$(BIN)/pip install --no-deps --upgrade --target .venv/flash lightning-flash==0.8.2 pytorch-lightning==1.9.5 \
		torchmetrics==0.10.3 "setuptools<70" jsonargparse==4.22.1 pyDeprecate
	@touch $@ .venv/.compiled

.venv/.compiled: setup.py datafetch/_kernels.c | $(BIN)/python
	$(BIN)/pip install --no-deps -e .
	@touch $@
