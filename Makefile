PYTHON ?= python3
VENV ?= .venv
PEERS ?= .venv-peers
OLDEST ?= .venv-oldest
TORCHES ?= 2.6.0 2.11.0 2.14.1
TORCH_DIR ?= .venv-torch
BIN = $(VENV)/bin
# These two pin OpenBLAS to an older, slower kernel where they are set.
FULL_SPEED = env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE
# Many tests start a Python, which is slow without bytecode.
PYTEST = env -u PYTHONDONTWRITEBYTECODE $(BIN)/pytest -q -n 2 --dist worksteal

.PHONY: setup demo test test-all test-quick test-oldest test-torch test-gpu lint docs peers bench publish agreement

setup: $(VENV)/.installed

$(VENV)/.installed: setup.cfg constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet -c constraints.txt -e '.[mujoco,dev]'
	touch $@

demo: setup
	$(FULL_SPEED) $(BIN)/tianshou-like train ppo InvertedDoublePendulum-v5 --total-steps 200000 --eval-every 20000

# The peers need other versions of some packages, so only those that are timed on both sides are pinned.
$(PEERS)/.installed: setup.cfg constraints.txt benchmark/peers.txt benchmark/peers-no-deps.txt
	$(PYTHON) -m venv $(PEERS)
	grep -E '^(ale-py|gymnasium|mujoco|numba|numpy|torch)==' constraints.txt > $(PEERS)/constraints.txt
	$(PEERS)/bin/pip install --quiet -c $(PEERS)/constraints.txt -r benchmark/peers.txt -e '.[atari,mujoco]'
	$(PEERS)/bin/pip install --quiet --no-deps -r benchmark/peers-no-deps.txt
	touch $@

peers: $(PEERS)/.installed
	@echo $(abspath $(PEERS))/bin/python

# The parts that time other libraries call `make peers` themselves.
bench: setup
	$(FULL_SPEED) $(BIN)/python benchmark/speed.py $(ARGS)

# The figures and tables of the docs, from benchmark/results.
publish: setup
	$(BIN)/python benchmark/publish.py
	$(BIN)/python -m docs.algorithm_pages

agreement: $(PEERS)/.installed
	$(PEERS)/bin/python benchmark/agreement.py $(ARGS)

test: setup
	$(PYTEST) --brief

test-all: setup
	$(PYTEST) $(ARGS)

test-quick: setup
	$(PYTEST) --quick $(ARGS)

test-gpu: setup
	@$(BIN)/python -c "import sys, torch; torch.cuda.is_available() or sys.exit('make test-gpu needs a CUDA device, and a build of torch for it in $(VENV)')"
	$(BIN)/pytest -q -n 4 --dist worksteal tests/test_cuda.py $(ARGS)

# Each dependency at its lower bound in setup.cfg. torch stays as pinned, as its other builds are several GB.
$(OLDEST)/.installed: setup.cfg constraints.txt
	$(PYTHON) -m venv --clear $(OLDEST)
	sed -nE '/^dev =/,/^$$/d; /torch/d; s/^ +([A-Za-z0-9_-]+)(\[.*\])?>=([0-9.]+).*/\1==\3/p' setup.cfg > $(OLDEST)/constraints.txt
	grep '^torch==' constraints.txt >> $(OLDEST)/constraints.txt
	$(OLDEST)/bin/pip install --quiet -c $(OLDEST)/constraints.txt -e '.[mujoco,dev]'
	touch $@

test-oldest: $(OLDEST)/.installed
	$(OLDEST)/bin/pytest -q -n 2 --dist worksteal $(ARGS)

# The fused backend on other versions of torch. Each is several GB, in a folder that shadows the pinned one.
$(TORCH_DIR)/%/.installed: | setup
	$(BIN)/pip install --quiet --no-compile --upgrade --target $(@D) torch==$*
	touch $@

test-torch: $(TORCHES:%=$(TORCH_DIR)/%/.installed)
	set -e; for version in $(TORCHES); do \
		export PYTHONPATH=$(CURDIR):$(abspath $(TORCH_DIR))/$$version; \
		$(BIN)/python -c "import torch; print('torch', torch.__version__)"; \
		$(BIN)/pytest -q tests/compiler tests/policy/test_parity.py $(ARGS); \
	done

$(VENV)/.docs-installed: $(VENV)/.installed
	$(BIN)/pip install --quiet -c constraints.txt -e '.[docs]'
	touch $@

docs: $(VENV)/.docs-installed
	$(BIN)/mkdocs build --strict

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
