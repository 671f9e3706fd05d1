PYTHON ?= python3
BIN := .venv/bin
STAGES := training pipelines retrieval serving
# These let mypy, import-linter and editors find the stages under their import names.
LINKS := $(STAGES:%=dermray/%)

.PHONY: setup demo lint test test-cluster tools quick bench constraints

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

# Ray nodes and S3 in namespaces with no route out. FAULT_RUNS=5 tries each fault once.
test-cluster: setup tools
	DERMRAY_SEALED=1 unshare --map-root-user --net --pid --kill-child --mount-proc \
		bash -c '$(BIN)/pytest tests/cluster; exit $$?'

tools:
	.ci/install-tools

quick: setup
	$(BIN)/pytest -m 'not ray and not slow'

# PHOTOS is a folder of JPEGs.
bench: setup
	$(BIN)/python -m benchmarks.scoring $(PHOTOS)
	$(BIN)/python -m benchmarks.scoring $(PHOTOS) --model starter --views auto --engine auto \
		--images 600 --tuned-images 120 --stock-images 30 --fewer-views 9
	$(BIN)/python -m benchmarks.network $(PHOTOS)
	$(BIN)/python -m benchmarks.serving latency $(PHOTOS) --model starter --views auto

constraints:
	$(BIN)/python -m pip freeze --exclude-editable > constraints.txt
