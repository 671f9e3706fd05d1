PYTHON ?= $(shell cat .python-version)
BIN := .venv/bin
# A file's tests, or a class's, stay on one worker, as they may share a server.
WORKERS ?= 3
PYTEST := $(BIN)/pytest --numprocesses $(WORKERS) --dist loadscope --no-loadscope-reorder
# uv finds or fetches that Python, whatever `python3` is.
OWN_UV := $(CURDIR)/.tools/uv
UV := $(shell command -v uv || echo "$(OWN_UV)/bin/uv")
# From /, because here pyenv would read .python-version, and may not have that Python.
GET_UV := test -x "$(UV)" || (cd / && python3 -m venv "$(OWN_UV)" && "$(OWN_UV)/bin/pip" install -q uv)
# The tests start hundreds of processes, and each would compile dermray anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup demo lint test test-cluster tools quick bench constraints

setup: .venv/installed

.venv/pyvenv.cfg: .python-version
	@$(GET_UV)
	"$(UV)" venv --quiet --clear --seed --python $(PYTHON) .venv

.venv/installed: .venv/pyvenv.cfg pyproject.toml constraints.txt
	@$(GET_UV)
	"$(UV)" pip install --quiet --python .venv --compile-bytecode --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: setup
	$(BIN)/dermray demo

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# Without a tool, the tests that need it are skipped, and pytest ends by listing them.
test: lint
	.ci/install-tools || true
	$(PYTEST)

# Ray nodes and S3 in namespaces with no route out. FAULT_RUNS=5 tries each fault once.
test-cluster: setup tools
	DERMRAY_SEALED=1 unshare --map-root-user --net --pid --kill-child --mount-proc \
		bash -c '$(BIN)/pytest tests/cluster; exit $$?'

tools:
	.ci/install-tools

quick: setup
	$(PYTEST) -m 'not ray and not slow'

# PHOTOS is a folder of JPEGs. LARGE may name one with photos of 6 megapixels or more.
LARGE ?= $(PHOTOS)
BENCH := $(BIN)/python -m benchmarks
STARTER := $(BENCH).scoring --model starter --engine auto

bench: setup tools
	@test -d "$(PHOTOS)" || { echo "Give a folder of JPEGs: make bench PHOTOS=DIR"; exit 2; }
	$(BENCH).scoring $(PHOTOS)
	$(STARTER) $(PHOTOS) --views auto --images 200 --tuned-images 20 --stock-images 0 --fewer-views 8
	$(STARTER) $(PHOTOS) --views auto --images 10 --tuned-images 0 --stock-images 10
	$(STARTER) $(LARGE) --views 1 --megapixels 6 --images 60 --stock-images 60
	$(BENCH).network $(PHOTOS)
	$(BENCH).serving latency $(PHOTOS) --model starter --views auto --count 24
	$(BENCH).training_step
	$(BENCH).archives growth --sizes 10000
	$(BENCH).interfaces $(PHOTOS)

constraints: setup
	"$(UV)" pip freeze --quiet --python .venv --exclude-editable --exclude pip > constraints.txt
