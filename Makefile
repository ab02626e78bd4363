# Each target builds the environment that it needs, and keeps it for next time.
PYTHON ?= python3
SOURCES := $(sort $(shell find tape ops gradients gradcheck -type f -not -path '*/__pycache__/*'))

EXTRAS_demo := jit,examples
EXTRAS_dev := dev
EXTRAS_bench := bench

.PHONY: help demo test lint docs bench clean FORCE
.PRECIOUS: .venv-%/dependencies .venv-%/sources

help:
	@echo "make demo    train a classifier on handwritten digits"
	@echo "make test    run the tests (ARGS goes to pytest)"
	@echo "make lint    check formatting, types and the order of imports between layers"
	@echo "make docs    regenerate docs/ops.md and the type stubs"
	@echo "make bench   time gradtape against its peers (try ARGS=--help)"
	@echo "make clean   remove the environments and everything built"

demo: .venv-demo/sources
	.venv-demo/bin/python examples/digits.py

test: .venv-dev/sources
	.venv-dev/bin/python -m pytest -n 2 $(ARGS)

lint: .venv-dev/sources
	.venv-dev/bin/ruff check .
	.venv-dev/bin/ruff format --check .
	.venv-dev/bin/mypy -p gradtape
	.venv-dev/bin/lint-imports --no-logo

docs: .venv-dev/sources
	.venv-dev/bin/python -m docs.ops_page > docs/ops.md
	.venv-dev/bin/python -m docs.stubs

bench: .venv-bench/sources
	@.venv-bench/bin/python -m benchmarks $(ARGS)

clean:
	rm -rf .venv-demo .venv-dev .venv-bench build dist gradtape.egg-info

# A strict editable install links the four folders into one package, which mypy and import-linter
# need. Edits show at once, but a new or removed file calls for new links.
INSTALL = $(@D)/bin/python -m pip install --quiet --config-settings editable_mode=strict

.venv-%/dependencies: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(INSTALL) --editable '.[$(EXTRAS_$*)]'
	@echo $(SOURCES) > $(@D)/sources
	@touch $@

.venv-%/sources: .venv-%/dependencies FORCE
	@echo $(SOURCES) | cmp -s - $@ && test -d build/__editable__.gradtape-* \
		|| { $(INSTALL) --no-deps --editable . && echo $(SOURCES) > $@; }
