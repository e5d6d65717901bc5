# Needs only Python 3 and make. Everything is installed inside this folder, from uv.lock.
UV := .tools/uv/bin/uv
BIN := .venv/bin
NODE_SDK := tests/clients/node/node_modules/.package-lock.json
PORT ?= 8000

.PHONY: demo test test-models test-package bench docs

demo: .venv/.runtime
	$(BIN)/tierwise demo --port $(PORT)

# A test that needs a missing program (.ci/run lists them) is skipped, and says so.
test: .venv/.development $(if $(shell command -v npm),$(NODE_SDK))
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest -n auto

# Real SmolLM2 models in Ollama, and a few steps of LoRA. Needs ollama; downloads 4.5 GB once.
test-models: .venv-models/.installed
	.venv-models/bin/python -m pytest -m models

# Installs from a wheel and from a git URL, outside the checkout, and runs what a new user would.
test-package: .venv/.development
	$(BIN)/pytest -m package

# Tierwise beside LiteLLM's proxy. Needs Linux, two cores and redis-server.
bench: .venv/.development .tools/litellm/.installed
	$(BIN)/python -m compileall -q gateway distill routers policies
	$(BIN)/python -m benchmarks.speed

docs: .venv/.development
	$(BIN)/python -m scripts.write_references

$(UV):
	python3 -m venv .tools/uv
	.tools/uv/bin/pip install --quiet 'uv>=0.14,<0.15'

.venv/.runtime: $(UV) pyproject.toml uv.lock
	$(UV) sync --locked --inexact --no-dev
	touch $@

.venv/.development: $(UV) pyproject.toml uv.lock
	$(UV) sync --locked
	touch $@

$(NODE_SDK): tests/clients/node/package-lock.json
	npm ci --prefix tests/clients/node --no-audit --no-fund

# PyTorch comes through pip, which honours a CPU-only index if you have configured one.
.venv-models/.installed: .venv/.development
	$(BIN)/python -m venv .venv-models
	.venv-models/bin/pip install --quiet "$$($(UV) export --frozen --extra lora --no-hashes | grep '^torch==')"
	$(UV) export --quiet --frozen --extra lora --no-hashes --no-emit-project --prune torch \
		--output-file .venv-models/requirements.txt
	$(UV) pip install --quiet --python .venv-models --no-deps -r .venv-models/requirements.txt -e .
	touch $@

.tools/litellm/.installed: | .venv/.development
	$(UV) venv --clear --python $(BIN)/python .tools/litellm
	$(UV) pip install --quiet --compile-bytecode --python .tools/litellm 'litellm[proxy]==1.108.22'
	touch $@
