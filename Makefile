# Everything is installed inside this folder: Python packages in .venv, servers in .tools.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python --constraint constraints.txt
export PATH := $(CURDIR)/$(BIN):$(PATH):$(CURDIR)/.tools/bin

.PHONY: demo test quick lint docs servers wheel bench reference pictures constraints

demo: .venv/.product ## The whole pipeline on the simulator, in ./demo
	$(BIN)/panoptes demo demo

# Fleet tests spend much of their time waiting, and idle BLAS threads spin.
test: lint docs servers ## Lint, types, layers, the manual and tests. ARGS go to pytest
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 4 --dist worksteal $(ARGS)

quick: .venv/.dev ## The quicker tests, which need no server or browser
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 \
		-m 'not (fleet or browser or store or reference or calibration or real_model or slow)' $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check --quiet
	$(BIN)/lint-imports
	$(BIN)/mypy

docs: .venv/.dev ## Build the manual as a site with search, in ./site
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --quiet

servers: .venv/.dev ## Redis, MongoDB and an S3 server, where PATH lacks them
	$(BIN)/python scripts/servers.py .tools

wheel: servers ## Build the wheel, and try it outside the checkout
	scripts/check_wheel.sh

bench: servers ## The figures of docs/explanation/performance.md
	$(BIN)/python -m benchmarks $(ARGS)

reference: .venv/.dev ## Rewrite docs/reference/commands.md from --help
	$(BIN)/python scripts/reference.py > docs/reference/commands.md

pictures: .venv/.dev ## Redraw the manual's pictures from its examples
	$(BIN)/python -m scripts.pictures

constraints: $(BIN)/uv ## Pin the newest versions that pyproject.toml allows
	$(BIN)/uv pip compile --quiet --upgrade --universal --python-version 3.11 --no-header \
		--no-annotate --all-extras --group dev pyproject.toml --output-file constraints.txt

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv

.venv/.product: pyproject.toml constraints.txt | $(BIN)/uv
	$(INSTALL) --editable .
	@touch $@

.venv/.dev: pyproject.toml constraints.txt | $(BIN)/uv
	$(INSTALL) --editable '.[evals]' --group dev
	@touch $@
