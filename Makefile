# Each target sets up its own virtual environment. Choose the interpreter with PYTHON=python3.12.
PYTHON ?= python3
VERSION := $(shell $(PYTHON) -c "import sys; print('%d.%d' % sys.version_info[:2])")
DEV := .venv/dev-$(VERSION)
DEMO := .venv/demo-$(VERSION)
PYTEST_ARGS ?= -n 2

LIBTPU := libtpu; python_version >= '3.12' and sys_platform == 'linux' and platform_machine == 'x86_64'

export TPU_SKIP_MDS_QUERY := 1

.PHONY: demo fuzz test test-quick test-cluster smoke gpu-wheels gpu-check lint docs notebooks wheel bench clean

demo: $(DEMO)/installed
	$(DEMO)/bin/replicax demo $(ARGS)

test: $(DEV)/installed
	$(DEV)/bin/python -m pytest -q $(PYTEST_ARGS)

test-quick: $(DEV)/installed
	$(DEV)/bin/python -m pytest -q -m "not slow" $(PYTEST_ARGS)

# Real mpirun, Slurm and network namespaces. It needs root, and lists what it skipped and why.
test-cluster: $(DEV)/installed
	$(DEV)/bin/python -m pytest -q -rs tests/real_clusters

# A few tests in an environment of their own, for another Python or another JAX.
JAX_VERSION ?= 0.12.1
SMOKE := .venv/smoke-$(VERSION)-$(JAX_VERSION)
smoke:
	$(PYTHON) -m venv $(SMOKE)
	$(SMOKE)/bin/python -m pip install --quiet -c constraints.txt uv
	grep -v -E '^(jax|jaxlib)=' constraints.txt > $(SMOKE)/constraints.txt
	$(SMOKE)/bin/uv pip install --quiet --python $(SMOKE)/bin/python -c $(SMOKE)/constraints.txt \
		-e ".[ps]" jax==$(JAX_VERSION) jaxlib==$(JAX_VERSION) pytest pytest-timeout pytest-xdist hypothesis
	$(SMOKE)/bin/python -m pytest -q tests/core/test_jax_compat.py tests/accelerator \
		tests/multihost/test_self_test.py

# For a GPU machine that has JAX and no network. Run gpu-wheels where there is one, with the same
# version of Python, and take .wheels/ along. gpu-check needs it only if a package is missing.
gpu-wheels:
	$(PYTHON) -m pip download --quiet --only-binary :all: --dest .wheels -c constraints.txt \
		optax orbax-checkpoint "etils[epath]" safetensors cloudpickle distributed pytest
	rm -f .wheels/jax-* .wheels/jaxlib-* .wheels/numpy-* .wheels/scipy-* .wheels/ml_dtypes-*

gpu-check:
	if [ -d .wheels ] && [ ! -d .venv/gpu ]; then \
		$(PYTHON) -m pip install --quiet --no-index --no-deps --target .venv/gpu .wheels/*.whl; fi
	PYTHONPATH="$(CURDIR)/src:$(CURDIR)/.venv/gpu$${PYTHONPATH:+:$$PYTHONPATH}" \
		$(PYTHON) -m benchmarks.gpu_check $(ARGS)

# Random steps against plain JAX, for 20 minutes or with ARGS="--minutes 5".
fuzz: $(DEV)/installed
	PYTHONPATH=tests $(DEV)/bin/python -m fuzz.search $(ARGS)

lint: $(DEV)/installed
	$(DEV)/bin/ruff check .
	$(DEV)/bin/ruff format --check .
	$(DEV)/bin/mypy
	$(DEV)/bin/lint-imports

docs: $(DEV)/installed
	$(DEV)/bin/mkdocs build --strict

notebooks: $(DEV)/installed
	$(DEV)/bin/python notebooks/execute.py

# Runs the demo from a built wheel, in a new environment outside the checkout.
wheel: $(DEV)/installed
	$(DEV)/bin/uv build --quiet --wheel --clear --out-dir dist
	folder=$$(mktemp -d) && trap 'rm -rf "$$folder"' EXIT && \
	$(DEV)/bin/uv venv --quiet --python $(DEV)/bin/python "$$folder" && \
	$(DEV)/bin/uv pip install --quiet --python "$$folder/bin/python" -c constraints.txt \
		"$$(ls dist/*.whl)[demo]" && \
	cd "$$folder" && test -f lib/*/site-packages/replicax/py.typed && bin/replicax demo

bench: $(DEV)/installed
	$(DEV)/bin/python -m benchmarks.run $(ARGS)

clean:
	rm -rf .venv dist site

.venv/%-$(VERSION)/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c "import sys; sys.exit('replicax needs Python 3.11 or later: pass PYTHON=python3.12' if sys.version_info < (3, 11) else 0)"
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet -c constraints.txt uv
	$(@D)/bin/uv pip install --quiet --compile-bytecode --python $(@D)/bin/python \
		-c constraints.txt -e ".[$*]"
	[ $* != dev ] || $(@D)/bin/uv pip install --quiet --python $(@D)/bin/python -c constraints.txt \
		"$(LIBTPU)" || echo "No libtpu, so the tests that compile for TPUs will be skipped." >&2
	touch $@
