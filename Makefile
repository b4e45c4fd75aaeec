PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt

PYTEST := -m pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder
NOT_QUICK := slow or servers or network or shared or gpu
OLDEST_TORCH := 2.8.0
NEWEST_TORCH := 2.16.0

.PHONY: demo test test-rest test-any-torch test-matrix test-all lint
.PHONY: gpu-wheels gpu-check generate payload payload-pins tools frameworks programs matrix

demo: $(VENV)/.demo
	$(BIN)/mfu-exporter demo $(if $(STEPS),--steps $(STEPS)) $(ARGS)

# The quick tests, which need no server, no root and no network.
test: $(VENV)/.dev
	$(BIN)/python $(PYTEST) -m 'not ($(NOT_QUICK))' $(ARGS)

test-rest: $(VENV)/.dev
	$(BIN)/python $(PYTEST) -m '$(NOT_QUICK)' $(ARGS)

# Counting and harmlessness, under PYTHON and whichever torch it has.
test-any-torch:
	$(PYTHON) $(PYTEST) -m 'not servers' tests/counting tests/recording tests/torch_compat tests/diagnosis/test_profiles.py $(ARGS)

# The same on the oldest torch that the package accepts, and on the newest torch and Python.
test-matrix: matrix
	$(MAKE) test-any-torch PYTHON=.matrix/oldest/bin/python ARGS='--ignore tests/torch_compat/test_renaming.py $(ARGS)'
	$(MAKE) test-any-torch PYTHON=.matrix/newest/bin/python

test-all: test test-rest test-matrix

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# Gathers all that gpu-check needs but torch and numpy, for the Python of the GPU's machine. It needs the network.
GPU_PYTHON ?= $(shell $(PYTHON) -c 'import sys; print(*sys.version_info[:2], sep=".")')
GPU_MACHINE ?= x86_64
gpu-wheels: $(VENV)/.dev
	rm -rf .gpu-wheels
	mkdir .gpu-wheels
	$(BIN)/uv pip compile --quiet pyproject.toml tests/gpu/requirements.txt --constraints constraints.txt \
		--excludes tests/gpu/provided.txt --python-version $(GPU_PYTHON) --python-platform $(GPU_MACHINE)-manylinux_2_28 \
		--output-file .gpu-wheels/requirements.txt
	$(BIN)/python -m pip download --quiet --no-deps --only-binary :all: --python-version $(GPU_PYTHON) \
		$(foreach each,2014 _2_17 _2_28,--platform manylinux$(each)_$(GPU_MACHINE)) \
		--requirement .gpu-wheels/requirements.txt --dest .gpu-wheels

# Uses PYTHON's own torch, and the wheels if they have been gathered. It installs nothing and needs no network.
gpu-check:
	$(PYTHON) -m tests.gpu.check $(ARGS)

# The files that are made from others: dashboards, plain alert rules, the metric table and the list of patches.
generate: $(VENV)/.dev
	$(BIN)/python -m contrib.generate

# The folder that puts the agent into jobs that have not installed it.
payload:
	rm -rf build/payload
	$(PYTHON) contrib/payload/build.py build/payload

# Pins the payload's libraries, with their hashes, at the newest versions that its oldest Python can run.
payload-pins: $(VENV)/.dev
	for each in contrib/payload/requirements/*.in; do \
		$(BIN)/uv pip compile --quiet --upgrade $$each --excludes contrib/payload/requirements/excluded.txt \
			--python-version 3.10 --python-platform linux --generate-hashes --no-header --no-annotate \
			--output-file $${each%.in}.txt || exit; \
	done

# For the operations tests: Helm, a Kubernetes API server, a Prometheus with Kubernetes discovery, Compose,
# Prometheus 3, VictoriaMetrics, and Pythons for the payload: one too old, the oldest and the newest.
tools: .tools/bin/docker-compose .tools/sid/vmalert $(foreach each,3.8 3.10 3.14,.tools/python$(each)/bin/python)
.tools/sid/vmalert: | .tools/bin/docker-compose
	.ci/newer-servers .tools/sid
.tools/python%/bin/python: | .tools/bin/docker-compose
	micromamba create --quiet --yes --prefix $(CURDIR)/.tools/python$* --channel conda-forge python=$*
.tools/bin/docker-compose:
	micromamba create --quiet --yes --prefix $(CURDIR)/.tools --channel conda-forge \
		kubernetes-helm kubernetes-server kubernetes-client etcd prometheus docker-compose bubblewrap openssh

# The training frameworks that tests/frameworks runs. They get an environment of their own, on top of the tests' one,
# since other libraries load some of them wherever they are installed.
frameworks: .frameworks/.done .tools/llamafactory/.done
.frameworks/.done: tests/frameworks/requirements.txt tests/frameworks/without-dependencies.txt $(VENV)/.dev
	$(call layered,.frameworks)
	DS_BUILD_OPS=0 .frameworks/bin/python -m pip install --quiet --constraint constraints.txt --requirement $<
	.frameworks/bin/python -m pip install --quiet --no-deps --requirement tests/frameworks/without-dependencies.txt
	touch $@

# Its source archive, since the wheel lacks cal_ppl.py. It imports torchaudio and kernels, but needs neither for text.
.tools/llamafactory/.done: tests/frameworks/llamafactory.txt $(VENV)/.dev | .tools/bin/docker-compose
	$(call layered,$(@D))
	$(@D)/bin/python -m pip install --quiet --requirement $<
	$(@D)/bin/python -m pip download --quiet --no-deps --no-binary llamafactory --dest $(@D) llamafactory==0.9.5
	tar --extract --strip-components 1 --file $(@D)/llamafactory-0.9.5.tar.gz --one-top-level=$(@D)/source
	touch $(@D)/source/src/torchaudio.py
	echo 'raise ImportError' > $(@D)/source/src/kernels.py
	touch $@

# The libraries whose programs tests/programs runs unchanged.
programs: .programs/.done
.programs/.done: tests/programs/requirements.txt pyproject.toml $(VENV)/.dev
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(@D)
	$(BIN)/uv pip install --quiet --python $(@D)/bin/python --requirements $< --editable .
	touch $@

# The environments of test-matrix. Each has PyPI's own build of its torch.
matrix: .matrix/oldest/.done .matrix/newest/.done
.matrix/oldest/.done: $(BIN)/python
.matrix/newest/.done: .tools/python3.14/bin/python
.matrix/oldest/.done: VERSION := $(OLDEST_TORCH)
.matrix/newest/.done: VERSION := $(NEWEST_TORCH)
.matrix/oldest/.done .matrix/newest/.done: tests/requirements-matrix.txt pyproject.toml constraints.txt $(VENV)/.dev
	$(BIN)/uv venv --quiet --clear --python $(filter %/python,$^) $(@D)
	grep -v '^torch==' constraints.txt > $(@D)/constraints.txt
	$(BIN)/uv pip install --quiet --python $(@D)/bin/python --constraints $(@D)/constraints.txt \
		--requirements tests/requirements-matrix.txt --editable . torch==$(VERSION)
	touch $@

define layered
	$(BIN)/python -m venv $(1)
	$(BIN)/python -c 'import site; print(f"import site; site.addsitedir({site.getsitepackages()[0]!r})")' \
		> "$$($(1)/bin/python -c 'import site; print(site.getsitepackages()[0])')/tests.pth"
endef

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# The demo keeps a torch that the environment already has. TORCH names another version.
$(VENV)/.demo: pyproject.toml constraints.txt | $(BIN)/python
	if [ -n '$(TORCH)' ] || $(BIN)/python -m pip show --quiet torch 2>/dev/null; \
	then $(BIN)/python -m pip install --quiet --editable . $(if $(TORCH),torch==$(TORCH)); \
	else $(PIP) --editable .; fi
	touch $@

$(VENV)/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) --editable '.[dev]'
	touch $@ $(VENV)/.demo
