PYTHON ?= python3
MAIN := .venv/main/bin/python
GLUONTS := .venv/gluonts/bin/python
MXNET := .venv/mxnet/bin/python
IS_LINUX := $(filter Linux,$(shell uname -s))

# MXNet has a wheel for x86-64 Linux, and the numpy that it needs for Python up to 3.11.
HAS_MXNET := $(shell $(PYTHON) -c "import platform, sys; \
	print('yes' * ((sys.platform, platform.machine()) == ('linux', 'x86_64') and sys.version_info < (3, 12)))")
NO_MXNET := @echo "MXNet is left out: it needs x86-64 Linux and Python 3.10 or 3.11 (make PYTHON=...)."
BESIDE_MXNET := numpy,torch,tensorflow,mxnet
PYTEST := -m pytest -q --numprocesses 2 --dist loadgroup --no-loadscope-reorder
# What runs again without the kernels. It must take less than a minute on two cores.
CORE_TESTS := core/test_random.py collate pipeline compatibility/test_draws.py \
	compatibility/test_stored.py loader/test_printing.py loader/test_rows.py loader/test_streams.py
KERNELS := $(shell find batchkit -name '*.pyx')
INCLUDED := $(foreach kernel,$(KERNELS),\
	$(addprefix $(dir $(kernel)),$(shell sed -n 's/^include "\(.*\)"/\1/p' $(kernel))))
SOURCES := $(KERNELS) $(INCLUDED) $(shell find batchkit -name '*.py')

# The demo installs only the frameworks that it runs. MXNet needs an environment of its own.
BACKENDS ?= torch jax
OTHERS := $(filter-out mxnet,$(BACKENDS))
WITH_MXNET := $(if $(HAS_MXNET),$(filter mxnet,$(BACKENDS)))
INSTALL := bin/python -m pip install --quiet --no-compile --disable-pip-version-check
NEEDS_numpy := numpy
NEEDS_torch := $(shell grep '^torch' requirements/tests.txt)
NEEDS_jax := jax
NEEDS_tensorflow := $(if $(filter Linux-x86_64,$(shell uname -s)-$(shell uname -m)),tensorflow-cpu,tensorflow)

.PHONY: test test-main test-gluonts test-triton test-plain test-mxnet test-cluster
.PHONY: lint docs demo bench dist clean

test: test-main test-gluonts test-triton test-plain test-mxnet test-cluster

test-main: .venv/main/ready
	$(MAIN) $(PYTEST) -m "not gluonts" $(ARGS)

test-gluonts: .venv/gluonts/ready
	$(GLUONTS) $(PYTEST) -m gluonts $$(grep -rl --include='test_*.py' gluonts tests) $(ARGS)

test-triton: $(if $(IS_LINUX),.venv/triton/ready)
	$(if $(IS_LINUX),.venv/triton/bin/python -m pytest -q tests/triton/test_*.py $(ARGS))

test-plain: .venv/main/ready
	$(MAIN) $(PYTEST) --without kernels --backends numpy,torch $(addprefix tests/,$(CORE_TESTS)) $(ARGS)

test-mxnet: $(if $(HAS_MXNET),.venv/mxnet/ready)
	$(if $(HAS_MXNET),$(MXNET) $(PYTEST) --backends $(BESIDE_MXNET) --no-repeats $(ARGS),$(NO_MXNET))

test-cluster: .venv/main/ready
	@if $(MAIN) tools/loopback-only --check; then \
		$(MAIN) tools/loopback-only $(MAIN) $(PYTEST) --cluster tests/cluster; \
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

demo: $(if $(OTHERS),.venv/demo/ready) $(if $(WITH_MXNET),.venv/demo-mxnet/ready)
	$(if $(OTHERS),.venv/demo/$(INSTALL) $(foreach name,$(OTHERS),$(NEEDS_$(name))))
	$(if $(OTHERS),.venv/demo/bin/python examples/forecast.py $(DATA) --backend $(OTHERS))
	$(if $(WITH_MXNET),.venv/demo-mxnet/bin/python examples/forecast.py $(DATA) --backend mxnet)
	$(if $(filter mxnet,$(BACKENDS)),$(if $(HAS_MXNET),,$(NO_MXNET)))
	@echo
	@echo "One pipeline, on two worker processes, trained a model in each of: $(OTHERS) $(WITH_MXNET)"
	@echo "Equal digests show that they got the same batches, byte for byte. Each batch knew its"
	@echo "source rows, which led to the windows with the worst loss."
	@echo "Next, read examples/forecast.py, and take the tutorial in docs/index.md. For other frameworks"
	@echo "or your own series: make demo BACKENDS='tensorflow mxnet' DATA=series.csv"

# The kernels are compiled while the frameworks are being installed.
.venv/demo/ready: WANTED = $(foreach name,$(OTHERS),$(NEEDS_$(name)))
.venv/demo-mxnet/ready: WANTED = mxnet==1.9.1 numpy==1.23.5
.venv/demo/ready .venv/demo-mxnet/ready: pyproject.toml setup.py $(SOURCES)
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip wheel --quiet --no-deps --wheel-dir $(@D)/wheel . & \
		$(@D)/$(INSTALL) pandas $(WANTED); status=$$?; wait $$! && exit $$status
	$(@D)/$(INSTALL) --force-reinstall --no-deps $(@D)/wheel/*.whl
	$(@D)/$(INSTALL) $(@D)/wheel/*.whl
	touch $@

# A wheel is made for each of these that runs.
PYTHONS ?= $(foreach minor,10 11 12 13 14 15,$(shell python3.$(minor) -c \
	"import sys; print(sys.executable)" 2>/dev/null))

dist: .venv/dist/ready
	.venv/dist/bin/python tools/dist.py $(PYTHONS)

.venv/dist/ready: requirements/dist.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/$(INSTALL) --requirement $<
	touch $@

bench: .venv/gluonts/peers
	$(GLUONTS) -m benchmarks $(ARGS)

.venv/gluonts/peers: .venv/gluonts/ready requirements/bench.txt
	$(GLUONTS) -m pip install --quiet --requirement requirements/bench.txt
	touch $@

# These hold a library or two, and take everything else from the main environment.
.venv/gluonts/ready .venv/triton/ready: .venv/%/ready: .venv/main/ready requirements/%.txt
	$(MAIN) -m venv --without-pip $(@D)
	$(MAIN) -c "import site; print(f'import site; site.addsitedir({site.getsitepackages()[0]!r})')" \
		> "$$(echo $(@D)/lib/python*/site-packages)/main.pth"
	$(@D)/bin/python -m pip install --quiet --requirement requirements/$*.txt
	touch $@

.venv/%/ready: requirements/%.txt requirements/tests.txt pyproject.toml setup.py $(KERNELS) $(INCLUDED)
	$(PYTHON) -m venv .venv/$*
	.venv/$*/bin/python -m pip install --quiet --requirement requirements/$*.txt --editable .
	.venv/$*/bin/python -m compileall -q batchkit
	touch $@

clean:
	rm -rf .venv build dist site *.egg-info $(KERNELS:.pyx=.c) $(KERNELS:.pyx=.*.so)
