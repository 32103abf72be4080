PYTHON ?= python3
BIN := .venv/bin
OLDEST ?= .venv-oldest
# The lower bounds of setup.cfg's install_requires, as exact versions.
OLDEST_VERSIONS = $(shell sed -n '/^install_requires/,/^$$/s/>=/==/p' setup.cfg)
export NO_ALBUMENTATIONS_UPDATE := 1

.PHONY: demo test test-oldest lint docs bench

demo: .venv/.demo .venv/.compiled
	@$(BIN)/datafetch demo

test: .venv/.test .venv/.compiled
	$(BIN)/pytest -n 2 --dist worksteal
	DATAFETCH_PURE_PYTHON=1 $(BIN)/pytest -n 2 tests/values

test-oldest: $(OLDEST)/.installed
	$(OLDEST)/bin/python -m pytest $(addprefix tests/,values records ops hooks integrations api files pipeline)

docs: .venv/.test
	for page in $(basename $(notdir $(wildcard tools/*_page.py))); do $(BIN)/python -m tools.$$page || exit; done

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

$(OLDEST)/bin/python:
	$(PYTHON) -m venv $(OLDEST)

# The pinned extras are the releases that go with those versions. Tests of other optional libraries skip.
$(OLDEST)/.installed: setup.cfg | $(OLDEST)/bin/python
	$(OLDEST)/bin/pip install $(OLDEST_VERSIONS) torchvision==0.21.0 pytorch-lightning==2.5.0 tensordict==0.7.2 \
		accelerate attrs hypothesis pandas pydantic pytest scikit-image scikit-learn transformers==4.49.0
	@touch $@

.venv/.compiled: setup.py datafetch/_kernels.c | $(BIN)/python
	$(BIN)/pip install --no-deps -e .
	@touch $@
