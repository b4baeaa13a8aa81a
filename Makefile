PYTHON ?= python3
SOURCES := pyproject.toml CMakeLists.txt $(shell find csrc -type f)

.PHONY: demo serve test

# The demo has its own environment, because transformers imports PyTorch wherever it finds it.
demo: .venv-demo/installed
	.venv-demo/bin/python examples/demo.py

serve: .venv-demo/installed
	.venv-demo/bin/multigraft serve --adapter-dir examples/adapters

test: .venv/installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports
	.venv/bin/pytest

.venv-demo/installed: $(SOURCES)
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/pip install --quiet --editable .
	touch $@

.venv/installed: $(SOURCES)
	$(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet --editable '.[test]'
	touch $@
