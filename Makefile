# Every target sets up what it needs, in a virtual environment of its own.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The release that development uses. For another: make test TORCH="torch==2.11.0"
TORCH ?= torch==2.13.0
PYTEST_ARGS ?= -n 2 --dist loadfile

.PHONY: demo test test-slow test-kills test-gpu lint

demo: $(VENV)/.installed
	$(BIN)/hf-moe demo --overwrite

test: $(VENV)/.installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -m "not slow" $(PYTEST_ARGS)

# CPU builds of torch bring no Triton. Its interpreter and its compiler check the Triton kernels without a GPU.
test-slow: $(VENV)/.installed-dev
	$(BIN)/python -c "import triton" 2> /dev/null || $(BIN)/pip install --quiet --upgrade --target $(VENV)/triton triton
	PYTHONPATH=$(abspath $(VENV))/triton OMP_NUM_THREADS=1 $(BIN)/pytest -m slow $(PYTEST_ARGS)

test-kills: $(VENV)/.installed-dev
	KILL_SEEDS=100 OMP_NUM_THREADS=1 $(BIN)/pytest tests/train/test_kills.py

# Only our kernels are checked. cuda-bindings asks the driver for functions that it may lack, which is no error.
MEMCHECK := compute-sanitizer --tool memcheck --kernel-name kns=hf_moe --report-api-errors no --error-exitcode 1
test-gpu: $(VENV)/.installed-dev
	$(BIN)/pytest -m "gpu or multi_gpu" --require-gpu
	PYTORCH_NO_CUDA_MEMORY_CACHING=1 $(MEMCHECK) $(BIN)/pytest tests/kernels -m sanitize --require-gpu

# The GPU tests again, as on cards with 99 and 163 KB of shared memory. CARD_TESTS=sanitize runs just a few.
CARD_TESTS ?= gpu
.PHONY: test-other-cards
test-other-cards: $(VENV)/.installed-dev
	$(BIN)/pytest --card rtx -m "gpu and $(CARD_TESTS)" --require-gpu
	$(BIN)/pytest --card a100 -m "gpu and $(CARD_TESTS)" --require-gpu

# The checks that are too long for CI, or need other programs.
.PHONY: test-types test-harness test-runtimes test-lowest
test-types: $(VENV)/.installed-dev
	$(BIN)/pytest tests/surgery/test_every_type.py --sweep -s

test-harness: $(VENV)/.installed-dev
	$(BIN)/pip install --quiet lm-eval
	$(BIN)/pytest tests/cli/check_harness.py

.PHONY: test-publishers
test-publishers: $(VENV)/.installed-dev
	$(BIN)/pip install --quiet --upgrade --no-deps --target $(VENV)/publishers compressed-tensors nvidia-modelopt
	$(BIN)/pip install --quiet loguru nvidia-ml-py omegaconf "pulp<4" pydantic scipy
	PYTHONPATH=$(abspath $(VENV))/publishers $(BIN)/pytest tests/prepare/quantization/check_publishers.py

# Needs llama-server on the PATH. If convert_hf_to_gguf.py does not lie beside it: make test-runtimes LLAMA_CPP=FOLDER
LLAMA_CPP ?= $(dir $(shell command -v llama-server))
test-runtimes: $(VENV)/.installed-dev
	$(BIN)/pip install --quiet fastapi gguf openai protobuf requests sentencepiece uvicorn
	$(BIN)/pip install --quiet --upgrade --target $(VENV)/transformers4 "transformers==4.57.*"
	TRANSFORMERS_4=$(abspath $(VENV))/transformers4 LLAMA_CPP=$(LLAMA_CPP) $(BIN)/pytest tests/surgery/check_runtimes.py

# The lowest release that pyproject.toml allows of each dependency, but of torch, which TORCH sets.
LOWEST := $(shell sed -En '/^dependencies/,/^]/{/"torch/d;s/^ *"([^>]*)>=([0-9.]*).*/\1==\2/p;}' pyproject.toml)
LOWEST_TESTS ?= tests/storage tests/test_config.py tests/released tests/surgery tests/data tests/reports
# A stock Trainer under NumPy 1 cannot read the pinned random states.
test-lowest:
	$(PYTHON) -m venv $(VENV)/lowest
	$(VENV)/lowest/bin/pip install --quiet "$(TORCH)" $(LOWEST) markdown-it-py pytest --editable .
	$(VENV)/lowest/bin/pytest -m "not slow" -k "not resumes_to_the_same_end" $(LOWEST_TESTS)

.PHONY: api
api: $(VENV)/.installed
	$(BIN)/python docs/write_api.py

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
