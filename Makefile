PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: demo test lint gpu-check generate payload tools frameworks

demo: $(VENV)/.demo
	$(BIN)/mfu-exporter demo $(if $(STEPS),--steps $(STEPS)) $(ARGS)

test: $(VENV)/.dev
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# Uses PYTHON as it is if that already has what the checks need, as a GPU machine's usually does.
gpu-check:
	@if $(PYTHON) -c 'import torch, transformers, pytest, pynvml, prometheus_client, psutil, platformdirs, wrapt' 2>/dev/null; \
	then $(PYTHON) -m pytest -s tests/gpu; \
	else $(MAKE) test ARGS='-n 0 -s tests/gpu'; fi

# The files that are made from others: dashboards, plain alert rules, the metric table and the list of patches.
generate: $(VENV)/.dev
	$(BIN)/python -m contrib.generate

# The folder that puts the agent into jobs that have not installed it.
payload:
	rm -rf build/payload
	$(PYTHON) contrib/payload/build.py build/payload

# For the operations tests: Helm, a Kubernetes API server, a Prometheus with Kubernetes discovery, Compose,
# Prometheus 3, VictoriaMetrics, and Pythons for the payload: one too old, the oldest and the newest.
tools: .tools/bin/docker-compose .tools/sid/vmalert $(foreach each,3.8 3.10 3.14,.tools/python$(each)/bin/python)
.tools/sid/vmalert: | .tools/bin/docker-compose
	.ci/newer-servers .tools/sid
.tools/python%/bin/python: | .tools/bin/docker-compose
	micromamba create --quiet --yes --prefix $(CURDIR)/.tools/python$* --channel conda-forge python=$*
.tools/bin/docker-compose:
	micromamba create --quiet --yes --prefix $(CURDIR)/.tools --channel conda-forge \
		kubernetes-helm kubernetes-server kubernetes-client etcd prometheus docker-compose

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

define layered
	$(BIN)/python -m venv $(1)
	$(BIN)/python -c 'import site; print(f"import site; site.addsitedir({site.getsitepackages()[0]!r})")' \
		> "$$($(1)/bin/python -c 'import site; print(site.getsitepackages()[0])')/tests.pth"
endef

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) --editable .
	touch $@

$(VENV)/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) --editable '.[dev]'
	touch $@ $(VENV)/.demo
