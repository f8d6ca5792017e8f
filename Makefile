PYTHON ?= python3
CACHE ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/infer-ops
WORKERS ?= 2
NEWEST_TRITON := 3.9.0
BUILDER_VERSION := 0.16.2

# `make test PY=python3` uses an environment that you already have, and installs nothing into it.
PY := .venv/bin/python
ENV := $(if $(filter .venv/bin/python,$(PY)),.venv/.installed)
TRITON_DIR := $(CACHE)/triton-$(NEWEST_TRITON)-$(shell $(or $(wildcard $(PY)),$(PYTHON)) -c 'import sys; print(sys.implementation.cache_tag)')
BUILDER_DIR := $(CACHE)/kernel-builder-$(BUILDER_VERSION)
BUILDER ?= $(BUILDER_DIR)/bin/kernel-builder
USE_BUILD := LOCAL_KERNELS="$(shell sed -n 's/^repo-id = "\(.*\)"/\1/p' build.toml)=$(CURDIR)/build"
# A build needs only the standard library, except on Python 3.10, which has no TOML parser.
BUILD_PY := $(shell $(PYTHON) -c 'import tomllib' 2>/dev/null && echo $(PYTHON) || echo $(PY))

.PHONY: build venv demo bench test test-compile test-kernels-ci lint check-builder check-flake publish

build: $(if $(filter $(PY),$(BUILD_PY)),$(ENV))
	$(BUILD_PY) tools/build.py

venv: $(ENV)

demo: $(ENV) build
	$(USE_BUILD) $(PY) examples/generate.py $(ARGS)

bench: $(ENV) build
	$(PY) -m benchmarks.run $(ARGS)

test: $(ENV)
	$(PY) -m pytest -n $(WORKERS) -m "not compile_matrix" $(ARGS)

test-compile: $(ENV) $(TRITON_DIR)
	$(PY) -m pytest -n $(WORKERS) -m compile_matrix $(ARGS)
	PYTHONPATH="$(TRITON_DIR)" $(PY) -m pytest -n $(WORKERS) -m compile_matrix $(ARGS)

# As `nix run .#ci-test` does it: with the build, build.toml and the tests, and nothing else of the checkout.
test-kernels-ci: $(ENV) build
	stage=$$(mktemp -d) && trap 'rm -rf "$$stage"' EXIT && cp -R build.toml tests "$$stage" && \
	python=$$($(PY) -c 'import sys; print(sys.executable)') && cd "$$stage" && \
	$(USE_BUILD) "$$python" -m pytest tests -m kernels_ci --session-timeout 60 $(ARGS)

lint: $(ENV)
	$(PY) -m ruff check .
	$(PY) -m ruff format --check .
	$(PY) -m mypy

check-builder: $(ENV) $(BUILDER)
	$(PY) tools/check_builder.py "$(BUILDER)"

check-flake:
	@command -v nix-instantiate >/dev/null || { echo "check-flake needs Nix (on Debian: apt-get install nix-bin)" >&2; exit 1; }
	nix-instantiate --store dummy:// --parse flake.nix >/dev/null

publish: $(ENV)
	$(PY) tools/publish.py $(ARGS)

.venv/.installed: requirements-dev.txt
	@$(PYTHON) -c 'import sys; sys.exit("infer-ops needs Python 3.10 or later: set PYTHON" if sys.version_info < (3, 10) else 0)'
	test -x .venv/bin/pip || $(PYTHON) -m venv .venv
	$(PY) -m pip install -r requirements-dev.txt
	touch $@

$(TRITON_DIR): | $(ENV)
	rm -rf "$@.partial"
	$(PY) -m pip install --no-deps --target "$@.partial" triton==$(NEWEST_TRITON)
	mv "$@.partial" "$@"

# Unoptimised, since compiling it takes minutes and running it milliseconds.
$(BUILDER_DIR)/bin/kernel-builder:
	@command -v cargo >/dev/null || { echo "check-builder needs Rust's cargo: see https://rustup.rs" >&2; exit 1; }
	CARGO_PROFILE_DEV_DEBUG=false cargo install --locked --debug hf-kernel-builder --version $(BUILDER_VERSION) --root "$(BUILDER_DIR)"
