PYTHON ?= python3
SOURCES := pyproject.toml CMakeLists.txt $(shell find csrc -type f)
APT = $(if $(filter 0,$(shell id -u)),,sudo) env DEBIAN_FRONTEND=noninteractive apt-get -qq
REQUIREMENTS = import tomllib; project = tomllib.load(open("pyproject.toml", "rb"))["project"]; \
	print(*project["dependencies"], *project["optional-dependencies"]["test"], sep="\n")
# Before any test, so that none depends on which client was first to fill the cache.
FETCH = import transformers; \
	transformers.pipeline("text-generation", "HuggingFaceTB/SmolLM2-135M-Instruct", device="cpu")

.PHONY: bench bench-gpu chromium compile demo dependencies mutants sanitize serve simulate soak
.PHONY: test test-aarch64 test-gpu

# The demo has its own environment, because transformers imports PyTorch wherever it finds it.
demo: .venv-demo/installed
	.venv-demo/bin/python examples/demo.py

serve: .venv-demo/installed
	.venv-demo/bin/multigraft serve --adapter-dir examples/adapters

test: .venv/installed chromium
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports
	CUDA_VISIBLE_DEVICES= PYTHONDONTWRITEBYTECODE= OMP_NUM_THREADS=1 .venv/bin/pytest -n 2 --dist loadfile

# Without a GPU the same tests would pass by interpretation, so that is an error here.
test-gpu: .venv/installed
	.venv/bin/python -c 'import torch; torch.cuda.init()'
	.venv/bin/pytest tests/backends -k cuda

sanitize: .venv/installed
	.venv/bin/pip install --quiet nanobind cmake ninja
	tests/native/sanitize.sh .venv/bin/python

test-aarch64: .venv/installed
	.venv/bin/pip install --quiet nanobind
	tests/aarch64.sh .venv/bin/python

soak: .venv/installed
	.venv/bin/python -m tests.soak $(SOAK)

BENCH ?= --engines multigraft vllm llama.cpp
bench: .venv-demo/installed
	mkdir -p build
	.venv-demo/bin/python benchmarks/compare.py $(BENCH) > build/bench.jsonl
	.venv-demo/bin/python benchmarks/report.py build/bench.svg < build/bench.jsonl

FIRST ?= 0
COUNT ?= 100000
simulate: .venv/installed
	.venv/bin/python -m tests.simulation --first $(FIRST) --count $(COUNT)

mutants: .venv/installed
	.venv/bin/python -m tests.simulation.mutants

bench-gpu: .venv/installed
	.venv/bin/python benchmarks/gpu.py

# The page's tests drive it. Without apt, install it yourself and put it on PATH.
chromium:
	@command -v chromium >/dev/null || { $(APT) update && $(APT) install --no-install-recommends chromium; }

.venv-demo/installed: $(SOURCES)
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/pip install --quiet --editable .
	touch $@

.venv/installed: $(SOURCES)
	$(PYTHON) -m venv .venv
	$(MAKE) -j2 compile dependencies
	touch $@

# Side by side, since pip uses one core.
compile:
	.venv/bin/pip install --quiet --no-deps --editable .

dependencies:
	.venv/bin/python -c '$(REQUIREMENTS)' > .venv/requirements.txt
	.venv/bin/pip install --quiet --no-warn-conflicts --requirement .venv/requirements.txt
	.venv/bin/python -c '$(FETCH)'
