PYTHON ?= python3
MAIN := .venv/main/bin/python
MXNET := .venv/mxnet/bin/python

# MXNet has a wheel for x86-64 Linux, and the numpy that it needs for Python up to 3.11.
HAS_MXNET := $(shell $(PYTHON) -c "import platform, sys; \
	print('yes' * ((sys.platform, platform.machine()) == ('linux', 'x86_64') and sys.version_info < (3, 12)))")
NO_MXNET := @echo "MXNet is left out: it needs x86-64 Linux and Python 3.10 or 3.11 (make PYTHON=...)."
BESIDE_MXNET := numpy,torch,tensorflow,mxnet
PYTEST := -m pytest -q --numprocesses 2 --dist loadfile
KERNELS := $(wildcard batchkit/*/*.pyx)
INCLUDED := $(wildcard batchkit/*/*.pxi) batchkit/sources/_row_loops.py

.PHONY: test test-main test-mxnet test-cluster lint docs demo bench clean

test: test-main test-mxnet test-cluster

test-main: .venv/main/ready
	$(MAIN) $(PYTEST) $(ARGS)

test-mxnet: $(if $(HAS_MXNET),.venv/mxnet/ready)
	$(if $(HAS_MXNET),$(MXNET) $(PYTEST) --backends $(BESIDE_MXNET) --no-repeats $(ARGS),$(NO_MXNET))

test-cluster: .venv/main/ready
	@if $(MAIN) tools/loopback-only --check; then \
		$(MAIN) tools/loopback-only $(MAIN) -m pytest -q --cluster tests/cluster; \
	else \
		echo "The cluster tests are left out: no network namespace can be made here."; \
	fi

lint: .venv/main/ready
	$(MAIN) -m ruff check . tools/loopback-only
	$(MAIN) -m ruff format --check . tools/loopback-only
	$(MAIN) -m mypy
	.venv/main/bin/lint-imports

docs: .venv/main/ready
	$(MAIN) -m mkdocs build

demo: .venv/main/ready $(if $(HAS_MXNET),.venv/mxnet/ready)
	$(MAIN) examples/forecast.py $(DATA) --backend torch tensorflow jax
	$(if $(HAS_MXNET),$(MXNET) examples/forecast.py $(DATA) --backend mxnet,$(NO_MXNET))

bench: .venv/main/peers
	$(MAIN) -m benchmarks $(ARGS)

.venv/main/peers: .venv/main/ready requirements/bench.txt
	$(MAIN) -m pip install --quiet --requirement requirements/bench.txt
	touch $@

.venv/%/ready: requirements/%.txt requirements/tests.txt pyproject.toml setup.py $(KERNELS) $(INCLUDED)
	$(PYTHON) -m venv .venv/$*
	.venv/$*/bin/python -m pip install --quiet --requirement requirements/$*.txt --editable .
	.venv/$*/bin/python -m compileall -q batchkit
	touch $@

clean:
	rm -rf .venv build dist site *.egg-info $(KERNELS:.pyx=.c) batchkit/*/*.so
