PYTHON ?= python3
BIN := .venv/bin
STAGES := training pipelines retrieval serving
# These let mypy, import-linter and editors find the stages under their import names.
LINKS := $(STAGES:%=dermray/%)

.PHONY: setup demo lint test quick bench constraints

setup: .venv/installed $(LINKS)

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

$(LINKS):
	ln -s ../$(@F) $@

demo: setup
	$(BIN)/dermray demo

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

test: lint
	$(BIN)/pytest

quick: setup
	$(BIN)/pytest -m 'not ray and not slow'

# PHOTOS is a folder of JPEGs.
bench: setup
	$(BIN)/python -m benchmarks.scoring $(PHOTOS)
	$(BIN)/python -m benchmarks.scoring $(PHOTOS) --model starter --views auto --engine auto \
		--images 600 --tuned-images 120 --stock-images 30

constraints:
	$(BIN)/python -m pip freeze --exclude-editable > constraints.txt
