PYTHON ?= python3
BIN := .venv/bin
export NO_ALBUMENTATIONS_UPDATE := 1

.PHONY: demo test lint

demo: .venv/.demo
	@$(BIN)/datafetch demo

test: .venv/.test
	$(BIN)/pytest -n 2

lint: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.demo: setup.cfg | $(BIN)/python
	$(BIN)/pip install -e ".[demo]"
	@touch $@

.venv/.test: setup.cfg | $(BIN)/python
	$(BIN)/pip install -e ".[test,lint]"
	@touch $@ .venv/.demo
