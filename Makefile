# Each target installs what it needs into a virtual environment of its own making.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest -q -n auto --maxprocesses 4 --dist worksteal
# Pinning OpenBLAS to an old core would slow the peers.
BENCHMARKS := env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/python -m benchmarks

# Without bytecode, each process that a test or a benchmark starts would parse fastgrad anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-thorough test-examples test-reference test-cuda check-gpu lint generated bench performance

demo: $(VENV)/has-demo
	$(BIN)/python examples/demo.py

test: $(VENV)/has-test
	FASTGRAD_BACKEND=cpu $(PYTEST) --ignore tests/cuda --ignore tests/examples -m "not thorough"

# The rest of the CPU's suite: what compiles a kernel for each case, or needs several processes.
# It has the sweeps of every operation through per-sample gradients, jvp and jit.
test-thorough: $(VENV)/has-test
	FASTGRAD_BACKEND=cpu $(PYTEST) --ignore tests/cuda --ignore tests/examples -m thorough

test-examples: $(VENV)/has-test
	FASTGRAD_BACKEND=cpu $(PYTEST) tests/examples

# The suite on the NumPy reference.
test-reference: $(VENV)/has-test
	FASTGRAD_BACKEND=numpy $(PYTEST) --ignore tests/cuda -m "not own_process"

# And on CUDA: a device if one answers, else emulation. The last lines say which.
test-cuda: $(VENV)/has-test $(VENV)/has-cuda-toolchain
	@command -v g++ >/dev/null || { echo "make test-cuda needs g++: please install it."; exit 1; }
	FASTGRAD_BACKEND=cuda $(PYTEST) -m "not own_process"

# On a GPU machine as it is: this installs nothing. PARTS="kernels suite" picks some.
check-gpu:
	$(PYTHON) -m tests.cuda.check_gpu $(PARTS)

# mypy and import-linter read the package as it is installed, with `kernels` inside it.
lint: $(VENV)/has-lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	rm -rf build/lint/fastgrad && mkdir -p build/lint
	cp -pr fastgrad pyproject.toml build/lint && cp -pr kernels build/lint/fastgrad
	cd build/lint && $(abspath $(BIN))/mypy && $(abspath $(BIN))/lint-imports

# The files that list every operation, and the reference.
generated: $(VENV)/has-test
	$(BIN)/python -m tests.tensor.stub
	$(BIN)/python -m tests.ops.supported
	$(BIN)/python -m tests.reference

# ONLY="masked optim.wngrad" picks subjects or their parts.
bench: $(VENV)/has-bench $(if $(shell command -v nvidia-smi),$(VENV)/has-cuda-toolchain)
	$(BENCHMARKS) $(ONLY)

# Runs them all, and rewrites the tables of docs/performance.md.
performance: $(VENV)/has-bench
	$(BENCHMARKS) --write

$(VENV)/has-%: $(VENV)/ready
	$(BIN)/python -m pip install --quiet --group $*
	@touch $@

$(VENV)/ready: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet "pip>=25.1"
	$(BIN)/python -m pip install --quiet --editable .
	@touch $@
