PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

TABLE_MODELS := dccnet_ti dccnet_ti_r8 dccnet_ti_r32 gfnet_ti deit_ti t2t_vit_7 gmlp_ti pit_ti tnt_ti localvit_t vitae_t pvt_t swin_t

.PHONY: demo test lint bench costs setup

demo: $(INSTALLED)
	$(BIN)/dccbench run demo --out outputs

test: $(INSTALLED)
	$(BIN)/pytest $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(INSTALLED)
	$(BIN)/pytest -o addopts=--import-mode=importlib --capture=no tests/perf $(ARGS)

# Count again what Tables 1 to 3 show. A test fails when the stored counts are out of date.
costs: $(INSTALLED)
	$(BIN)/dccbench profile $(TABLE_MODELS) --out results
	$(BIN)/dccbench profile deit_ti pvt_t swin_t dccnet_ti gfnet_ti --size 32 --classes 100 --out results
	$(BIN)/dccbench profile dccnet_ti --classes 100 --out results

setup: $(INSTALLED)

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --editable '.[dev]'
	touch $@
