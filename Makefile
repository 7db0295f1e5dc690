# Each target sets up what it needs in .venv. None needs torch or a CUDA toolkit.
PYTHON ?= python3
BIN := .venv/bin
# With no cached bytecode, each process that the tests start would compile its modules again.
PYTEST := PYTHONDONTWRITEBYTECODE= $(BIN)/python -m pytest -n auto --dist worksteal
SOURCES := $(wildcard kvcuda/*/*.pyx kvcuda/*/*.pxd kernels_src/*.cu kernels_src/*.cuh \
	kernels_src/*.h kernels_src/*.cpp)
# It declares torch but works without, so it is installed without its dependencies.
NIXL := nixl-cu13>=1.5.2,<1.6
MOONCAKE := mooncake-transfer-engine-non-cuda>=0.3.13
# Optional packages for the tests that skip without them, as in: make test WITH='mooncake dynamo'
WITH ?=
ifneq ($(filter dynamo,$(WITH)),)
export KVCUDA_DYNAMO_PYTHON := $(CURDIR)/.venv/dynamo/bin/python
endif
# What `dist` builds for, and what `check-dist` tests that with.
PYTHONS ?= python3.11 python3.12 python3.13
CUDA_PYTHONS ?= 12.9.4 13.*
DIST_TESTS ?= $(patsubst %,tests/core/test_%.py,process dlpack) \
	$(patsubst %,tests/paged/test_%.py,convert store table) \
	$(patsubst %,tests/offload/test_%.py,mover order host_cache parcel) \
	$(patsubst %,tests/prefix/test_%.py,packed packed_disk) tests/slots/test_leases.py

.PHONY: demo test test-long lint ptx check-ptx dist check-dist clean
.NOTPARALLEL:

demo: .venv/built
	$(BIN)/python examples/generate.py $(ARGS)
	@echo "That model ran in NumPy. To run it on a GPU, with CUDA graphs:" >&2
	@echo "  $(BIN)/pip install cupy-cuda13x && $(BIN)/python examples/cupy_decode.py" >&2

test: .venv/built $(WITH:%=.venv/%)
	$(PYTEST) $(ARGS)

test-long: .venv/built $(WITH:%=.venv/%)
	$(PYTEST) --long $(ARGS)

lint: .venv/built .venv/tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	PATH="$(BIN):$$PATH" cython-lint $(filter %.pyx %.pxd,$(SOURCES))
	$(BIN)/mypy

ptx: .venv/tools
	$(BIN)/python kernels_src/build_ptx.py

check-ptx: .venv/tools
	$(BIN)/python kernels_src/build_ptx.py --check

dist: .venv/dist-tools
	@PATH="$(CURDIR)/$(BIN):$$PATH" tools/build_dist.sh $(PYTHONS)

check-dist:
	@CUDA_PYTHONS='$(CUDA_PYTHONS)' DIST_TESTS='$(DIST_TESTS)' tools/check_dist.sh $(PYTHONS)

clean:
	rm -rf .venv build dist *.egg-info kvcuda/*/*.so

.venv/created:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and \
		"kvcuda needs Python 3.11 or later: make PYTHON=python3.12 ...")'
	$(PYTHON) -m venv .venv
	@touch $@

.venv/built: .venv/created pyproject.toml setup.py $(SOURCES)
	@echo "Building kvcuda, which takes a minute or two."
	$(BIN)/pip install -q -e '.[test]'
	$(BIN)/pip install -q --no-deps '$(NIXL)'
	@touch $@

.venv/mooncake: .venv/created pyproject.toml
	$(BIN)/pip install -q '$(MOONCAKE)'
	@touch $@

# Dynamo has an environment of its own, since it pins packages that kvcuda's tests use too.
.venv/dynamo: .venv/created
	$(PYTHON) -m venv $@
	$@/bin/pip install -q 'ai-dynamo-runtime==1.6.*' || (rm -r $@; false)

# NVRTC and ptxas are pinned: other releases emit other PTX.
.venv/tools: .venv/created Makefile
	$(BIN)/pip install -q cython-lint==0.22.* mypy==2.5.* ruff==0.17.* \
		nvidia-cuda-nvrtc-cu12==12.2.140 nvidia-cuda-nvcc-cu12==12.2.140
	@touch $@

.venv/dist-tools: .venv/created Makefile
	$(BIN)/pip install -q auditwheel==6.* build patchelf
	@touch $@
