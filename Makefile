# Every target sets up .venv itself.
PYTHON ?= $(shell for p in python3 python3.12 python3.11 python3.10; do \
	$$p -c 'import sys; sys.exit(not (3, 10) <= sys.version_info[:2] <= (3, 12))' 2>/dev/null \
	&& echo $$p && break; done)
# cuda12 or cuda13, by the driver and the card; nothing without a GPU.
CUDA := $(if $(PYTHON),$(shell $(PYTHON) -I server/monai_triton_server/gpu.py))
COMMA := ,
EXTRAS ?= dev$(if $(CUDA),$(COMMA)$(CUDA))
REPOSITORY ?= models
OUT ?= demo_output

BIN := .venv/bin
INSTALLED := .venv/.installed-$(subst $(COMMA),-,$(EXTRAS))
KERNELS := $(wildcard $(addprefix server/monai_triton_server/runtimes/native/,compiling.py kernels/*.[ch]))
ORACLES := build/oracles/.installed
MONAI_LABEL := build/monailabel/.installed
TORCHVISION := build/torchvision/.installed
ITK := build/itk/.installed
WEIGHTS_FLAG := $(if $(WEIGHTS),--weights "$(WEIGHTS)")
SCAN_FLAG := $(if $(SCAN),--scan "$(SCAN)")
# The two CuPys install into one folder, and each CUDA has its own build of torch.
OTHER_CUPY := $(if $(findstring cuda12,$(EXTRAS)),cupy-cuda13x,$(if $(findstring cuda13,$(EXTRAS)),cupy-cuda12x))
# Two test workers, where each can have a /dev/shm of its own. Each then takes one thread.
WORKER := tests/support/isolated_python.sh
WORKERS ?= $(shell $(WORKER) -c '' 2>/dev/null && echo --dist loadfile --no-loadscope-reorder --tx "2*popen//python=$(WORKER)")

# Most of their tests export a network, which takes seconds.
NOT_QUICK := $(addprefix --ignore=tests/,server/adding server/cli stored)

.PHONY: install oracles demo serve env notebook docs test-quick test test-full lint pins bench soak gpu-check

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt client/monai_triton/core/__init__.py $(KERNELS)
	@test -n "$(PYTHON)" || { echo "Python 3.10, 3.11 or 3.12 is needed: make PYTHON=..."; exit 1; }
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
ifneq ($(OTHER_CUPY),)
	! $(BIN)/pip show --quiet $(OTHER_CUPY) 2>/dev/null || $(BIN)/pip uninstall --quiet --yes $(OTHER_CUPY) torch
endif
	@rm -f .venv/.installed-*
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[$(EXTRAS)]'
	@# The nnunet extra, without timm and torchvision, which its U-Nets do not use.
	$(BIN)/pip install --quiet --constraint constraints.txt --no-deps dynamic-network-architectures
	@# pip compiles no editable package, and Python may be told to keep no bytecode.
	@$(BIN)/python -m compileall -q client server
	@touch $@

# nnU-Net, TotalSegmentator and TAPS, which the tests and the benchmark compare with, in a folder apart.
oracles: $(ORACLES) $(MONAI_LABEL) $(TORCHVISION)

$(ORACLES): tests/oracles.txt | $(INSTALLED)
	rm -rf build/oracles
	$(BIN)/pip install --quiet --no-deps --target build/oracles --requirement $<
	@# The search for any trainer imports these, which need timm and torchvision.
	rm -r build/oracles/nnunetv2/training/nnUNetTrainer/primus
	@touch $@

# It has the client of Slicer's plugin and a built OHIF, with which the tests call the gateway.
$(MONAI_LABEL): | $(INSTALLED)
	rm -rf build/monailabel
	$(BIN)/pip install --quiet --no-deps --no-compile --target build/monailabel monailabel==0.8.5
	@touch $@

# For the network of one recipe's test. Its compiled operators need CUDA's build of torch; that does not.
$(TORCHVISION): | $(INSTALLED)
	rm -rf build/torchvision
	$(BIN)/pip install --quiet --no-deps --no-compile --target build/torchvision torchvision==0.28.0
	: > build/torchvision/torchvision/_meta_registrations.py
	@touch $@

# For one slow test. It is large, and MONAI reads other formats with it wherever it finds it.
$(ITK): | $(INSTALLED)
	rm -rf build/itk
	$(BIN)/pip install --quiet --no-deps --no-compile --target build/itk itk-core==5.4.7 itk-numerics==5.4.7
	@touch $@

demo: install
ifdef SCAN
	@$(BIN)/monai-triton-server run "$(SCAN)" -o "$(OUT)" --preview $(WEIGHTS_FLAG) $(ARGS)
else
	@$(BIN)/monai-triton-server demo -o "$(OUT)" $(ARGS)
endif

serve: install
	@if [ -n "$(WEIGHTS)" ] || [ "$(REPOSITORY)" = models -a ! -e models/segmentation_3d/1/model.pt ]; \
	then ./download_model_repo.sh --repository "$(REPOSITORY)" $(WEIGHTS_FLAG); fi
	@exec $(BIN)/monai-triton-server serve --repository "$(REPOSITORY)" $(ARGS)

env: install
	@./build_env.sh $(if $(TRITON),--triton $(TRITON)) $(if $(CPU),--cpu) $(ARGS)

notebook: install
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[notebook]'
	$(BIN)/jupyter lab notebooks/client.ipynb

docs: install
	$(BIN)/mkdocs build --strict
	@echo "The manual is at build/site/index.html"

test-quick: install
	$(if $(WORKERS),OMP_NUM_THREADS=1) $(BIN)/pytest -m 'not ci and not slow and not gpu' --without-server $(NOT_QUICK) $(WORKERS) $(ARGS)

test: install oracles
	$(if $(WORKERS),OMP_NUM_THREADS=1) $(BIN)/pytest -m 'not ci and not slow and not gpu' $(WORKERS) $(ARGS)

test-full: install oracles $(ITK)
	$(BIN)/pytest -m 'not gpu' $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/shellcheck *.sh deploy/*.sh tests/support/*.sh .ci/run

# Whether constraints.txt can be met on each Python, with and without each CUDA. Installs nothing.
pins: install
	@for python in 3.10 3.11 3.12; do for cuda in '' '--extra cuda12' '--extra cuda13'; do \
	  echo "Python $$python $$cuda"; \
	  $(BIN)/uv pip compile --quiet --python $(BIN)/python --python-version $$python \
	    --python-platform x86_64-manylinux_2_35 --constraint constraints.txt \
	    --extra dev --extra notebook $$cuda pyproject.toml >/dev/null || exit; \
	done; done

bench: install oracles
	$(BIN)/python -m benchmarks $(SCAN_FLAG) $(WEIGHTS_FLAG) $(ARGS)

soak: install
	$(BIN)/python -m benchmarks.soak $(ARGS)

gpu-check: install oracles
	@$(BIN)/python -c 'import sys; from monai_triton_server.embedded.device import examine; \
	  gpu = examine(); gpu.name or sys.exit(gpu.problem or "no GPU is visible")'
	$(BIN)/pytest -m gpu
	$(BIN)/python -m benchmarks $(SCAN_FLAG) $(WEIGHTS_FLAG) $(ARGS)
