# Each target sets up its own virtual environment. Choose the interpreter with PYTHON=python3.12.
PYTHON ?= python3
VERSION := $(shell $(PYTHON) -c "import sys; print('%d.%d' % sys.version_info[:2])")
DEV := .venv/dev-$(VERSION)
DEMO := .venv/demo-$(VERSION)
PYTEST_ARGS ?= -n 2

export TPU_SKIP_MDS_QUERY := 1

.PHONY: demo test test-quick lint docs notebooks wheel bench clean

demo: $(DEMO)/installed
	$(DEMO)/bin/replicax demo $(ARGS)

test: $(DEV)/installed
	$(DEV)/bin/python -m pytest -q $(PYTEST_ARGS)

test-quick: $(DEV)/installed
	$(DEV)/bin/python -m pytest -q -m "not slow" $(PYTEST_ARGS)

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
	touch $@
