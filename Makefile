# Needs Python, Go and a C compiler. Each target installs the rest. docs/install.md describes them.

PYTHON ?= python3
VENV ?= .venv
GO_VENV ?= .venv-go
DEMO_VENV ?= .venv-demo
PYTEST_ARGS ?=
FAMILIES ?=
# uv installs torch sooner, but reads none of pip's settings. Where it fails, pip takes over.
USE_UV ?=
SANITIZERS ?= memcheck racecheck synccheck initcheck
GOLANGCI_LINT_VERSION := 2.12.2

SHELL := bash
.SHELLFLAGS := -euo pipefail -c
.DEFAULT_GOAL := demo
.PHONY: demo tools library test test-go test-python test-gpu sanitize
.PHONY: lint lint-python lint-c lint-go docs format wheel manylinux clean

BIN := $(abspath $(VENV))/bin
GO_BIN := $(abspath $(GO_VENV))/bin
DEV_TOOLS := $(VENV)/.installed-dev
GPU_TOOLS := $(VENV)/.installed-dev-gpu
# Go needs little from pip, and has it apart so as not to wait for torch.
GO_TOOLS := $(GO_VENV)/.installed-dev-go
GO_LINTER := $(GO_VENV)/golangci-lint-$(GOLANGCI_LINT_VERSION)/bin/golangci-lint

SOURCE_FOLDERS := gokern kernels pybind tests
# A header named for a processor is Go assembly.
C_SOURCES = $(shell find $(SOURCE_FOLDERS) \( -name '*.[ch]' -o -name '*.cu' -o -name '*.cuh' \) \
	! -name '*_amd64.h' ! -name '*_arm64.h')

# The assignment stands apart from the eval so that a failure stops the recipe.
CGO := cgo=$$("$(GO_BIN)/python" gobuild.py env); eval "$$cgo";
# With these, Go finds in its cache every package that was compiled for the library.
AS_LIBRARY := GOFLAGS="$$(go env GOFLAGS) -buildmode=pie -trimpath -tags=netgo"
IN_TREE := PYTHONPATH="$(CURDIR)/python"
PYTEST := $(IN_TREE) "$(BIN)/python" -m pytest --timeout=600
# These are slow under the race detector, which sees the same code in other tests. lint-go runs vet.
UNRACED := TestCPU(LongSums|NormsBackward|NormBackwardNeedsLittleMemory|LinearOfIntegers)
# setuptools never removes what it has copied here, so a deleted module would stay in the wheel.
FORGET_STAGED := rm -rf build/lib.* build/bdist.*

# Prints what building and running need, and the extras named as arguments, but not gokern itself.
define REQUIREMENTS
import sys, tomllib
with open("pyproject.toml", "rb") as file:
    config = tomllib.load(file)
extras = [need for extra in sys.argv[1:] for need in config["project"]["optional-dependencies"][extra]]
print(*config["build-system"]["requires"], *config["project"]["dependencies"], *extras, sep="\n")
endef

# Prints the extra that suits the driver, if there is no NVRTC yet for the GPU or, with none, for the simulator.
define MISSING_EXTRA
import gokern
if not (gokern.is_available() if gokern.devices() else gokern._runtime._devices.nvrtc_candidates()):
    print("cu12" if 0 < gokern._runtime._library.ask("system")["driver"] < 13000 else "cu13")
endef

export REQUIREMENTS MISSING_EXTRA
# The tools are installed without bytecode, and many tests start a process that would compile torch's source afresh.
unexport PYTHONDONTWRITEBYTECODE

demo: | $(DEMO_VENV)/pyvenv.cfg
	$(FORGET_STAGED)
	$(DEMO_VENV)/bin/python -m pip install .
	extra=$$($(DEMO_VENV)/bin/python -c "$$MISSING_EXTRA"); \
	if [[ $$extra ]]; then $(DEMO_VENV)/bin/python -m pip install ".[$$extra]"; fi
	$(DEMO_VENV)/bin/python -m gokern info
	$(DEMO_VENV)/bin/python -m gokern bench --quick
	$(DEMO_VENV)/bin/python tools/demo.py

wheel: | $(DEMO_VENV)/pyvenv.cfg
	$(FORGET_STAGED)
	$(DEMO_VENV)/bin/python -m pip wheel --no-deps --wheel-dir dist .

# Zig's C compiler links against the symbols of an older glibc than this machine's.
manylinux: | $(DEMO_VENV)/pyvenv.cfg
	$(FORGET_STAGED)
	rm -rf build/unchecked
	$(DEMO_VENV)/bin/python -m pip install auditwheel patchelf ziglang==0.17.*
	bin="$(abspath $(DEMO_VENV))/bin"; machine=$$(uname -m); \
	CC="'$$bin/python' -I -m ziglang cc -target $$machine-linux-gnu.2.28 -idirafter /usr/include" \
		"$$bin/python" -m pip wheel --no-deps --wheel-dir build/unchecked .; \
	PATH="$$bin:$$PATH" auditwheel repair --plat manylinux_2_28_$$machine --only-plat --wheel-dir dist build/unchecked/*.whl

tools: $(DEV_TOOLS) $(GO_TOOLS) $(GO_LINTER)

library: $(GO_TOOLS)
	GOGC=400 "$(GO_BIN)/python" gobuild.py build python/gokern/_core.abi3.so

test: test-go test-python

test-go: library
	$(CGO) nvrtc=$$($(IN_TREE) "$(GO_BIN)/python" -c 'import gokern; print(gokern._runtime._devices.nvrtc_candidates()[0])'); \
	GOKERN_TEST_NVRTC=$$nvrtc GOGC=400 go test -race -vet=off -skip '$(UNRACED)' ./...; \
	$(AS_LIBRARY) go test -vet=off -run '$(UNRACED)' $$(grep -rlE 'func $(UNRACED)' ./gokern | xargs dirname | sort -u)

test-python: library $(DEV_TOOLS)
	$(PYTEST) -n auto --dist worksteal $(PYTEST_ARGS)

# Each worker holds a context and a framework's memory pool, so there are fewer of them than cores.
test-gpu: library $(GPU_TOOLS)
	$(PYTEST) -n auto --maxprocesses=8 --dist worksteal --require-gpu -m 'not slow_build' --family='$(FAMILIES)' $(PYTEST_ARGS)

# With torch's caching allocator, an access past a tensor's end would land in memory that memcheck sees as valid.
sanitize: library $(GPU_TOOLS)
	for tool in $(SANITIZERS); do \
		GOKERN_TEST_SANITIZER=$$tool $(IN_TREE) compute-sanitizer --tool $$tool --error-exitcode 1 --print-limit 20 \
			"$(BIN)/python" -m pytest -m sanitize --require-gpu $(PYTEST_ARGS); \
	done

lint: lint-python lint-c lint-go docs

docs: $(DEV_TOOLS)
	"$(BIN)/mkdocs" build

lint-python: $(DEV_TOOLS)
	"$(BIN)/ruff" check
	"$(BIN)/ruff" format --check
	"$(BIN)/mypy"
	$(IN_TREE) "$(BIN)/lint-imports" --no-cache

lint-c: $(DEV_TOOLS)
	@"$(BIN)/clang-format" --dry-run --Werror $(C_SOURCES)

# Not AS_LIBRARY: under -trimpath, a cached cgo file names whichever checkout first built it, and the linter opens that.
lint-go: $(GO_TOOLS) $(GO_LINTER)
	changes=$$(gofmt -d $(SOURCE_FOLDERS)) && [[ ! $$changes ]] || { echo "$$changes"; exit 1; }
	$(CGO) GOGC=400 "$(GO_LINTER)" run

format: $(DEV_TOOLS)
	"$(BIN)/ruff" check --fix-only --select I
	"$(BIN)/ruff" format
	@"$(BIN)/clang-format" -i $(C_SOURCES)
	gofmt -w $(SOURCE_FOLDERS)

clean:
	rm -rf build dist python/*.egg-info python/gokern/*.so .mypy_cache .pytest_cache .ruff_cache __pycache__
	find python tests -name __pycache__ -prune -exec rm -r {} +

$(VENV)/pyvenv.cfg $(GO_VENV)/pyvenv.cfg $(DEMO_VENV)/pyvenv.cfg:
	$(PYTHON) -m venv $(@D)

$(DEV_TOOLS): EXTRAS := dev
$(GPU_TOOLS): EXTRAS := dev dev-gpu
$(GO_TOOLS): EXTRAS := dev-go
$(GPU_TOOLS): $(DEV_TOOLS)
$(DEV_TOOLS) $(GPU_TOOLS): | $(VENV)/pyvenv.cfg
$(GO_TOOLS): | $(GO_VENV)/pyvenv.cfg
$(DEV_TOOLS) $(GPU_TOOLS) $(GO_TOOLS): pyproject.toml
	"$(@D)/bin/python" -c "$$REQUIREMENTS" $(EXTRAS) > $@.txt
	pip() { "$(@D)/bin/python" -m pip install "$$@"; }; \
	$(if $(USE_UV),pip --quiet 'uv==0.14.*' && "$(@D)/bin/python" -m uv pip install --no-cache --requirement $@.txt ||) \
	pip --no-compile --requirement $@.txt
	touch $@

# Building it takes minutes, so conda-forge's build is used where micromamba is at hand.
$(GO_LINTER): | $(GO_VENV)/pyvenv.cfg
	command -v micromamba && micromamba create --quiet --yes --prefix "$(abspath $(@D)/..)" \
		--override-channels --channel conda-forge golangci-lint=$(GOLANGCI_LINT_VERSION) || \
	CGO_ENABLED=0 GOBIN="$(abspath $(@D))" go install \
		github.com/golangci/golangci-lint/v2/cmd/golangci-lint@v$(GOLANGCI_LINT_VERSION)
