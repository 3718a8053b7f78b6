# Every target sets up .venv itself.
PYTHON ?= $(shell for p in python3 python3.12 python3.11 python3.10; do \
	$$p -c 'import sys; sys.exit(not (3, 10) <= sys.version_info[:2] <= (3, 12))' 2>/dev/null \
	&& echo $$p && break; done)
# The pinned torch is built for CUDA 13.
EXTRAS ?= dev$(shell nvidia-smi -L >/dev/null 2>&1 && echo ,cuda13)
REPOSITORY ?= models
OUT ?= demo_output

BIN := .venv/bin
INSTALLED := .venv/.installed-$(subst $(shell echo ,),-,$(EXTRAS))
WEIGHTS_FLAG := $(if $(WEIGHTS),--weights "$(WEIGHTS)")
SCAN_FLAG := $(if $(SCAN),--scan "$(SCAN)")

.PHONY: install demo serve env notebook test test-full lint bench soak gpu-check

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	@test -n "$(PYTHON)" || { echo "Python 3.10, 3.11 or 3.12 is needed: make PYTHON=..."; exit 1; }
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[$(EXTRAS)]'
	@touch $@

demo: install
ifdef SCAN
	@$(BIN)/monai-triton-server run "$(SCAN)" -o "$(OUT)" --preview $(WEIGHTS_FLAG)
else
	@$(BIN)/monai-triton-server demo -o "$(OUT)"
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

test: install
	$(BIN)/pytest -m 'not slow and not gpu' $(ARGS)

test-full: install
	$(BIN)/pytest -m 'not gpu' $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/shellcheck *.sh deploy/*.sh .ci/run

bench: install
	$(BIN)/python -m benchmarks $(SCAN_FLAG) $(WEIGHTS_FLAG) $(ARGS)

soak: install
	$(BIN)/python -m benchmarks.soak $(ARGS)

gpu-check: install
	@$(BIN)/python -c 'import sys, torch; torch.cuda.is_available() or sys.exit("torch sees no GPU")'
	$(BIN)/pytest -m gpu
	$(BIN)/python -m benchmarks $(SCAN_FLAG) $(WEIGHTS_FLAG) $(ARGS)
