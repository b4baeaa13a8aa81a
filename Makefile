PYTHON ?= python3
SOURCES := pyproject.toml CMakeLists.txt $(shell find csrc -type f)
APT = $(if $(filter 0,$(shell id -u)),,sudo) env DEBIAN_FRONTEND=noninteractive apt-get -qq
REQUIREMENTS = import tomllib; project = tomllib.load(open("pyproject.toml", "rb"))["project"]; \
	print(*project["dependencies"], \
	*(line for extra in "$(EXTRAS)".split() for line in project["optional-dependencies"][extra]), \
	sep="\n")
# Before any test, so that none depends on which client was first to fill the cache.
FETCH = import huggingface_hub, transformers; \
	huggingface_hub.snapshot_download("HuggingFaceTB/SmolVLM-256M-Instruct", \
	allow_patterns=["*.json", "merges.txt", "model.safetensors"]); \
	transformers.pipeline("text-generation", "HuggingFaceTB/SmolLM2-135M-Instruct", device="cpu")

PYTEST = CUDA_VISIBLE_DEVICES= PYTHONDONTWRITEBYTECODE= OMP_NUM_THREADS=1 \
	$(VENV)/bin/pytest -n 2 --dist loadfile
# These tests need a large third-party tool, or minutes. `make test` runs all the others.
ECOSYSTEM := \
	tests/backends/cuda/test_compilation.py \
	tests/backends/cuda/test_families.py \
	tests/backends/cuda/test_image_models.py \
	tests/backends/cuda/test_quantized_models.py \
	tests/backends/cuda/test_traffic.py \
	tests/check_gpu/test_rehearsal.py \
	tests/cli/test_vllm_command.py \
	tests/cluster \
	tests/compat/test_langchain.py \
	tests/compat/test_lm_eval.py \
	tests/compat/test_threads.py \
	tests/compat/test_trl.py \
	tests/evaluation/test_report_in_browser.py \
	tests/evaluation/test_models.py \
	tests/images/test_adapter_kinds.py \
	tests/images/test_tower_variants.py \
	tests/jobs/test_sheets.py \
	tests/images/test_processors_without_torch.py \
	tests/images/http/test_batch.py \
	tests/lora/history/test_remote.py \
	tests/lora/remote/test_commands.py \
	tests/pooling/test_adapter_families.py \
	tests/pooling/test_adapter_sentence_transformers.py \
	tests/pooling/test_library_inputs.py \
	tests/pooling/test_sentence_transformers.py \
	tests/server/rollouts/test_endurance.py \
	tests/server/sdks \
	tests/server/page \
	tests/server/test_schema.py \
	tests/test_guide.py \
	tests/writers
# Triton's interpreter is slow. Under it, `make test` runs the conformance suite for text in fp32.
SLOWLY_INTERPRETED = test_conformance and cuda-float16 \
	or (test_conformance_images or test_conformance_towers) and cuda-float32
WITHOUT_RAY = $(shell grep -rLE '^ *(from|import) ray\b' src --include='*.py' --include='*.pyi')

.PHONY: bench bench-gpu check-gpu chromium compile demo dependencies mutants sanitize serve simulate soak
.PHONY: test test-aarch64 test-ecosystem test-gpu test-install

# The demo has its own environment, because transformers imports PyTorch wherever it finds it.
demo: .venv-demo/installed
	.venv-demo/bin/python examples/demo.py

serve: .venv-demo/installed
	.venv-demo/bin/multigraft serve --adapter-dir examples/adapters

test: VENV = .venv
test: .venv/installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	@echo mypy; .venv/bin/mypy --follow-imports=silent $(WITHOUT_RAY)
	.venv/bin/lint-imports
	$(PYTEST) $(ECOSYSTEM:%=--ignore=%) -k 'not ($(SLOWLY_INTERPRETED))'

test-ecosystem: VENV = .venv-ecosystem
test-ecosystem: .venv-ecosystem/installed chromium
	$(VENV)/bin/mypy
	$(PYTEST) $(ECOSYSTEM)
	$(PYTEST) tests/backends -k '$(SLOWLY_INTERPRETED)'

# This installs and downloads nothing.
check-gpu:
	$(PYTHON) -m tests.check_gpu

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

# INSTALL=wheel or INSTALL=git checks only that one.
test-install: .venv/installed
	.venv/bin/pip install --quiet build
	.venv/bin/python -m tests.install $(INSTALL)

soak: .venv/installed
	.venv/bin/python -m tests.soak $(SOAK)

BENCH_PEERS = --engines multigraft vllm llama.cpp --peer-repeat 1
BENCH ?= $(BENCH_PEERS)
BENCH_GGUF ?= mixed prefill single single-lora --rounds 1 $(BENCH_PEERS)
bench: .venv-demo/installed
	mkdir -p build
	.venv-demo/bin/python benchmarks/compare.py $(BENCH) > build/bench.jsonl
	$(if $(BENCH_GGUF),.venv-demo/bin/python benchmarks/compare.py $(BENCH_GGUF) --format Q4_K_M \
		--model HuggingFaceTB/SmolLM2-1.7B-Instruct >> build/bench.jsonl)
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

.venv/installed: EXTRAS = test
.venv-ecosystem/installed: EXTRAS = test test-ecosystem ray
.venv/installed .venv-ecosystem/installed: $(SOURCES)
	$(PYTHON) -m venv $(@D)
	$(MAKE) -j2 compile dependencies VENV=$(@D) EXTRAS="$(EXTRAS)"
	touch $@

# These two targets run side by side, since pip uses one core.
compile:
	$(VENV)/bin/pip install --quiet --no-deps --editable .

dependencies:
	$(VENV)/bin/python -c '$(REQUIREMENTS)' > $(VENV)/requirements.txt
	$(VENV)/bin/pip install --quiet --no-warn-conflicts --requirement $(VENV)/requirements.txt
	$(VENV)/bin/python -c '$(FETCH)'
