# Every target sets up what it needs, in a virtual environment of its own.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The release that development uses. For another: make test TORCH="torch==2.11.0"
TORCH ?= torch==2.13.0
PYTEST_ARGS ?= -n 2 --dist loadfile

.PHONY: demo test test-kills test-gpu lint

demo: $(VENV)/.installed
	$(BIN)/hf-moe demo --overwrite

test: $(VENV)/.installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest $(PYTEST_ARGS)

test-kills: $(VENV)/.installed-dev
	KILL_SEEDS=100 OMP_NUM_THREADS=1 $(BIN)/pytest tests/runs/test_kills.py

test-gpu: $(VENV)/.installed-dev
	$(BIN)/pytest -m gpu --require-gpu

# The checks that are too long for CI, or need other programs.
.PHONY: test-types test-runtimes test-lowest
test-types: $(VENV)/.installed-dev
	$(BIN)/pytest tests/surgery/test_every_type.py --sweep -s

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet "$(TORCH)" --editable .
	touch $@

# fairscale is only an oracle for the tests. Built in isolation, it would fetch a second torch.
$(VENV)/.installed-dev: $(VENV)/.installed
	$(BIN)/pip install --quiet --editable ".[dev]"
	$(BIN)/pip install --quiet --no-deps --no-build-isolation fairscale==0.4.13
	touch $@
