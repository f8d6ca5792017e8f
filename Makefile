PYTHON ?= python3
CACHE ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/infer-ops
WORKERS ?= 2
OLDEST_PYTHON := 3.10
OLDEST_TORCH := 2.10.0
NEWEST_TRITON := 3.9.0
BUILDER_VERSION := 0.16.2
ACTIONLINT_VERSION := 1.7.12
VLLM_VERSION := 0.36.0
ORIGINAL_WHEELS := flashinfer-python==0.7.8 sglang==1.0.1 vllm==$(VLLM_VERSION)
ORIGINAL_FLASH_ATTN := flash-attn==2.8.3.post2

# `make test PY=python3` uses an environment that you already have, and installs nothing into it.
PY := .venv/bin/python
ENV := $(if $(filter .venv/bin/python,$(PY)),.venv/.installed)
TRITON_DIR := $(CACHE)/triton-$(NEWEST_TRITON)-$(shell $(or $(wildcard $(PY)),$(PYTHON)) -c 'import sys; print(sys.implementation.cache_tag)')
BUILDER_DIR := $(CACHE)/kernel-builder-$(BUILDER_VERSION)
BUILDER ?= $(BUILDER_DIR)/bin/kernel-builder
ACTIONLINT_DIR := $(CACHE)/actionlint-$(ACTIONLINT_VERSION)
ACTIONLINT ?= $(ACTIONLINT_DIR)/bin/actionlint
OLDEST_DIR := $(CACHE)/python-$(OLDEST_PYTHON)-torch-$(OLDEST_TORCH)
ORIGINALS_DIR := $(CACHE)/originals-$(firstword $(shell echo $(ORIGINAL_WHEELS) $(ORIGINAL_FLASH_ATTN) | cksum))
VLLM_DIR := $(CACHE)/vllm-$(VLLM_VERSION)
VLLM_INSTALL := "$(VLLM_DIR)/bin/uv" pip install --quiet --no-cache --python "$(VLLM_DIR)/bin/python"
CONDA_CREATE := micromamba create --quiet --yes --override-channels --channel conda-forge
USE_BUILD := LOCAL_KERNELS="$(shell sed -n 's/^repo-id = "\(.*\)"/\1/p' build.toml)=$(CURDIR)/build"
# A build needs only the standard library, except on Python 3.10, which has no TOML parser.
BUILD_PY := $(shell $(PYTHON) -c 'import tomllib' 2>/dev/null && echo $(PYTHON) || echo $(PY))

.PHONY: build venv demo bench test test-sweep models-page test-compile test-kernels-ci test-oldest test-originals
.PHONY: test-vllm lint api check-builder check-flake check-workflows publish
.PHONY: install-builder install-other-versions install-other-projects

build: $(if $(filter $(PY),$(BUILD_PY)),$(ENV))
	$(BUILD_PY) tools/build.py

venv: $(ENV)

demo: $(ENV) build
	$(USE_BUILD) $(PY) examples/generate.py $(ARGS)

bench: $(ENV) build
	$(PY) -m benchmarks.run $(ARGS)

test: $(ENV)
	$(PY) -m pytest -n $(WORKERS) --dist worksteal -m "not compile_matrix and not sweep" $(ARGS)

# Every model type in transformers, against eager attention.
test-sweep: $(ENV)
	$(PY) -m pytest -n $(WORKERS) -m sweep $(ARGS)

# Runs the whole sweep, and writes docs/models.md if no cell is wrong.
models-page: $(ENV)
	rows=$$(mktemp -d) && trap 'rm -rf "$$rows"' EXIT && \
	MODELS_PAGE_ROWS="$$rows" $(PY) -m pytest -n $(WORKERS) tests/sweep/test_every_model.py -k right_or_refused && \
	$(PY) tests/sweep/page.py "$$rows"

# kernels_ci takes the kernels through the newest Triton's interpreter as well. NEWEST_TRITON_ARGS is for that run alone.
test-compile: $(ENV) $(TRITON_DIR)
	$(PY) -m pytest -n $(WORKERS) -m compile_matrix $(ARGS)
	PYTHONPATH="$(TRITON_DIR)" $(PY) -m pytest -n $(WORKERS) -m "compile_matrix or kernels_ci" $(ARGS) $(NEWEST_TRITON_ARGS)

# As `nix run .#ci-test` does it: with the build, build.toml and the tests, and nothing else of the checkout, and with
# the folder of the variant that `kernels` chooses on PYTHONPATH.
test-kernels-ci: $(ENV) build
	stage=$$(mktemp -d) && trap 'rm -rf "$$stage"' EXIT && cp -R build.toml tests "$$stage" && \
	python=$$($(PY) -c 'import sys; print(sys.executable)') && cd "$$stage" && \
	variant=$$("$$python" -c 'import kernels, pathlib; print(*kernels.get_local_kernel(pathlib.Path("$(CURDIR)/build")).__path__)') && \
	PYTHONPATH="$$variant$${PYTHONPATH:+:$$PYTHONPATH}" $(USE_BUILD) \
	"$$python" -m pytest tests -m kernels_ci --session-timeout 60 $(ARGS)

# On the oldest Python and torch that the package takes. pip picks an older transformers there too.
# The environment takes gigabytes, so it stays only if the tests fail.
test-oldest: $(OLDEST_DIR)/.installed
	$(MAKE) test PY="$(OLDEST_DIR)/bin/python"
	rm -rf "$(OLDEST_DIR)"

# The drop-ins' signatures, against those of the libraries that they stand in for.
test-originals: $(ENV) $(ORIGINALS_DIR)
	INFER_OPS_ORIGINALS="$(ORIGINALS_DIR)" $(PY) -m pytest tests/compat/test_signatures.py $(ARGS)

# The plugin in the real vLLM, on a CPU. Each process would compile vLLM's source anew if it kept no bytecode.
test-vllm: $(VLLM_DIR)/.installed
	$(VLLM_INSTALL) --reinstall --no-deps --no-build-isolation . plugins/vllm/tests/platform
	PYTHONDONTWRITEBYTECODE= "$(VLLM_DIR)/bin/python" -m pytest plugins/vllm/tests $(ARGS)

lint: $(ENV)
	$(PY) -m ruff check .
	$(PY) -m ruff format --check .
	$(PY) -m mypy
	PYTHONPATH=torch-ext $(PY) -c 'from importlinter.cli import lint_imports_command as run; run()' --no-cache

# Records additions to the public API in tests/public_api.txt, refuses changes that break callers, and writes docs/api.md.
api: $(ENV) build
	$(PY) tests/public_api.py build
	$(PY) tools/api_reference.py

check-builder: $(ENV) $(BUILDER)
	$(PY) tools/check_builder.py "$(BUILDER)"

check-flake:
	@command -v nix-instantiate >/dev/null || { echo "check-flake needs Nix (on Debian: apt-get install nix-bin)" >&2; exit 1; }
	nix-instantiate --store dummy:// --parse flake.nix >/dev/null

# actionlint also checks the steps' scripts, if it finds shellcheck.
check-workflows: $(ACTIONLINT)
	PATH="$(ACTIONLINT_DIR)/bin:$$PATH" "$(ACTIONLINT)" .github/workflows/*.yml

publish: $(ENV)
	$(PY) tools/publish.py $(ARGS)

# The checks install what they need. .ci/run makes these ahead of them, in the background.
install-builder: $(BUILDER)
install-other-versions: $(TRITON_DIR) $(OLDEST_DIR)/.installed
install-other-projects: $(VLLM_DIR)/.installed $(ORIGINALS_DIR)

.venv/.installed: requirements-dev.txt
	@$(PYTHON) -c 'import sys; sys.exit("infer-ops needs Python 3.10 or later: set PYTHON" if sys.version_info < (3, 10) else 0)'
	test -x .venv/bin/pip || $(PYTHON) -m venv .venv
	$(PY) -m pip install -r requirements-dev.txt
	touch $@

$(OLDEST_DIR)/.installed: requirements-dev.txt
	@command -v micromamba >/dev/null || { echo "test-oldest needs micromamba" >&2; exit 1; }
	rm -rf "$(OLDEST_DIR)"
	$(CONDA_CREATE) --prefix "$(OLDEST_DIR)" python=$(OLDEST_PYTHON) pip
	sed 's/^torch==.*/torch==$(OLDEST_TORCH)/' requirements-dev.txt >"$(OLDEST_DIR)/requirements.txt"
	"$(OLDEST_DIR)/bin/python" -m pip install --quiet -r "$(OLDEST_DIR)/requirements.txt"
	touch "$@"

# With uv, since pip cannot leave a requirement out.
$(VLLM_DIR)/.installed: plugins/vllm/tests/excluded.txt
	@$(PYTHON) -c 'import sys; sys.exit("vLLM needs Python 3.11 or later: set PYTHON" if sys.version_info < (3, 11) else 0)'
	test -x "$(VLLM_DIR)/bin/pip" || $(PYTHON) -m venv "$(VLLM_DIR)"
	"$(VLLM_DIR)/bin/python" -m pip install --quiet 'uv~=0.13.15'
	$(VLLM_INSTALL) --excludes $< vllm==$(VLLM_VERSION) 'pytest~=9.2' 'pytest-timeout~=2.4' 'hatchling>=1.27'
	touch "$@"

$(TRITON_DIR): | $(ENV)
	rm -rf "$@.partial"
	$(PY) -m pip install --no-deps --target "$@.partial" triton==$(NEWEST_TRITON)
	mv "$@.partial" "$@"

# Archives, which are read and never installed. pip runs flash-attn's setup.py to learn its version, and that needs `wheel`.
$(ORIGINALS_DIR): | $(ENV)
	rm -rf "$@.partial"
	$(PY) -m pip download --quiet --no-deps --dest "$@.partial" --only-binary :all: --python-version 3.11 \
	--platform manylinux_2_28_x86_64 --platform manylinux_2_34_x86_64 $(ORIGINAL_WHEELS)
	$(PY) -m pip install --quiet --no-deps --target "$@.partial/tools" wheel
	PYTHONPATH="$@.partial/tools" FLASH_ATTENTION_SKIP_CUDA_BUILD=TRUE \
	$(PY) -m pip download --quiet --no-deps --dest "$@.partial" --no-build-isolation $(ORIGINAL_FLASH_ATTN)
	mv "$@.partial" "$@"

# Unoptimised, since compiling it takes minutes and running it milliseconds.
$(BUILDER_DIR)/bin/kernel-builder:
	@command -v cargo >/dev/null || { echo "check-builder needs Rust's cargo: see https://rustup.rs" >&2; exit 1; }
	CARGO_PROFILE_DEV_DEBUG=false cargo install --locked --debug hf-kernel-builder --version $(BUILDER_VERSION) --root "$(BUILDER_DIR)"

$(ACTIONLINT_DIR)/bin/actionlint:
	@command -v micromamba >/dev/null || { echo "check-workflows needs micromamba, or ACTIONLINT=/path/to/actionlint" >&2; exit 1; }
	$(CONDA_CREATE) --prefix "$(ACTIONLINT_DIR)" actionlint=$(ACTIONLINT_VERSION) shellcheck
