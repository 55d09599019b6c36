PYTHON ?= python3
VENV ?= .venv
# The CUDA extra that suits the driver: cuda13, cuda12, or nothing with no GPU. `make test CUDA=cuda13` forces one.
CUDA ?= $(shell nvidia-smi 2>/dev/null | sed -nE 's/.*CUDA[A-Za-z ]*Version: *12\..*/cuda12/p; s/.*CUDA[A-Za-z ]*Version: *1[3-9]\..*/cuda13/p')
# On Linux the tests build the emitted code for real GPUs even where there is none.
TEST_CUDA := $(or $(CUDA),$(if $(filter Linux,$(shell uname -s)),cuda13))
TESTING := compiler browser $(if $(CUDA),,$(VENV)/torch-for-cpu) $(VENV)/installed-test$(TEST_CUDA:%=+%) \
	$(if $(filter cuda13,$(TEST_CUDA)),$(VENV)/nvcc)
BIN := $(VENV)/bin
comma := ,

.PHONY: demo test campaign racecheck compiler browser
.NOTPARALLEL:
.PRECIOUS: $(VENV)/installed-%

# With no GPU and no C compiler, the extra that brings one.
CPU := $(if $(CUDA)$(shell echo | $${CC:-cc} -E - >/dev/null 2>&1 && echo found),,cpu)

demo: $(VENV)/installed-examples$(CUDA:%=+%)$(CPU:%=+%)
	$(BIN)/python examples/01_ladder.py --page output/ladder.html $(if $(PHOTO),"$(PHOTO)")

test: $(TESTING)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/python -m compileall -q schedconv
	$(BIN)/pytest -q -n auto --dist worksteal

racecheck: $(TESTING)
	compute-sanitizer --tool racecheck --error-exitcode 1 $(BIN)/python tests/support/racecheck.py

# cuda-bindings asks the driver for functions that it may lack, which memcheck would count as errors.
campaign: $(TESTING) $(if $(CUDA),racecheck)
	$(BIN)/pytest -q -n auto --dist worksteal --exhaustive
	$(BIN)/python tests/support/campaign.py
	$(BIN)/python tests/support/campaign.py --device cpu --cases 1000 --sanitized
	$(BIN)/python tests/support/fuzz_text.py
	$(if $(CUDA),compute-sanitizer --report-api-errors no --error-exitcode 1 $(BIN)/python tests/support/campaign.py --device cuda --cases 300 --sanitized)
	$(if $(CUDA),compute-sanitizer --tool racecheck --error-exitcode 1 $(BIN)/python tests/support/campaign.py --device cuda --cases 300 --sanitized)

compiler:
	@command -v c++ >/dev/null || { apt-get update -qq && apt-get install -y -qq g++; } || \
		echo "There is no C++ compiler, so the tests of the host build will be skipped."

browser:
	@{ command -v chromium || command -v google-chrome; } >/dev/null || { apt-get update -qq && apt-get install -y -qq chromium; } || \
		echo "There is no Chromium, so the tests of the explorer's page will be skipped."

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

# PyTorch's usual build for Linux brings 5 GB of CUDA libraries.
$(VENV)/torch-for-cpu: | $(BIN)/pip
	@$(BIN)/pip install -q "torch==2.13.0+cpu" 2>/dev/null || \
		echo "pip finds no +cpu build of PyTorch, and takes the usual one. PIP_EXTRA_INDEX_URL can name PyTorch's own index."
	touch $@

# For the tests of export.
$(VENV)/nvcc: | $(BIN)/pip
	command -v nvcc >/dev/null || $(BIN)/pip install -q "cuda-toolkit[nvcc,crt,nvvm,cccl,cudart]==13.0.*"
	touch $@

$(VENV)/installed-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e ".[$(subst +,$(comma),$*)]"
	touch $@
