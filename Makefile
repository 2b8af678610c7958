PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

TABLE_MODELS := dccnet_ti dccnet_ti_r8 dccnet_ti_r32 gfnet_ti deit_ti t2t_vit_7 gmlp_ti pit_ti tnt_ti localvit_t vitae_t pvt_t swin_t

ABLATION_MODELS := gfnet_ti_res2 dccnet_ti_res1 dccnet_ti_plus1 dccnet_ti_spatial nomixer_ti
NANO_MODELS := $(basename $(notdir $(wildcard models/*_nano*.toml)))
ON_GPU = --data "$$DATA" --device cuda --out results

.PHONY: demo quick test lint bench gpu-speed costs results gpu-results setup

demo: $(INSTALLED)
	$(BIN)/dccbench run demo --out outputs

# Three processes fill two cores, since the cluster tests mostly wait. Those are long, so files start in order.
test: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/pytest -p no:benchmark -n 3 --dist loadfile --no-loadscope-reorder $(ARGS)

quick:
	$(MAKE) test ARGS='-n 2 -m "not slow and not slurm"'

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(INSTALLED)
	$(BIN)/pytest -o addopts=--import-mode=importlib --gpu --capture=no --benchmark-quiet -q $(or $(ARGS),tests/perf)

# Check the kernels and CUDA graphs on this GPU, and only then time them.
gpu-speed: $(INSTALLED)
	$(BIN)/python -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else "PyTorch sees no GPU.")'
	$(BIN)/pytest --gpu tests/kernels tests/scaling tests/training/test_graph.py tests/runtime/test_own_process.py
	$(MAKE) bench ARGS='tests/perf/test_mixer.py tests/perf/test_step.py'

# Count again what the tables show. A test fails when the stored counts are out of date.
costs: $(INSTALLED)
	$(BIN)/dccbench profile $(TABLE_MODELS) --out results
	$(BIN)/dccbench profile deit_ti pvt_t swin_t dccnet_ti dccnet_ti_r8 dccnet_ti_r32 gfnet_ti \
		$(ABLATION_MODELS) $(NANO_MODELS) --size 32 --classes 100 --out results
	$(BIN)/dccbench profile dccnet_ti deit_ti pvt_t swin_t --classes 100 --out results
	$(BIN)/python -c 'import pathlib; from dccbench.analysis.audit import probe; probe().write(pathlib.Path("results"))'

# Rebuild everything in results/ from its records. A test fails when the tables or the page differ.
results: $(INSTALLED)
	$(RM) -r results/tables results/figures/*.png results/figures/*.pdf results/figures/.written
	$(BIN)/dccbench tables results
	cp results/tables/scaling.csv results/scaling.csv
	$(BIN)/dccbench report results --figures results/figures

# Fill the full-size CIFAR-100 cells, one whole group after another. It resumes if stopped.
gpu-results: $(INSTALLED)
	$(if $(DATA),,$(error Give the CIFAR-100 folder: make gpu-results DATA=PATH))
	$(BIN)/dccbench run cifar100-short $(ON_GPU)
	$(BIN)/dccbench run cifar100 $(ON_GPU) --models dccnet_ti,gfnet_ti,deit_ti
	$(BIN)/dccbench run cifar100-deit $(ON_GPU)
	$(BIN)/dccbench run ablation $(ON_GPU)
	$(BIN)/dccbench run cifar100 $(ON_GPU) --models dccnet_ti_r8,dccnet_ti_r32
	$(BIN)/dccbench run cifar100 $(ON_GPU) --models pvt_t,swin_t
	$(BIN)/dccbench run cifar100-transfer $(ON_GPU)
	$(BIN)/dccbench run cifar100-tuned $(ON_GPU)
	$(MAKE) results

setup: $(INSTALLED)

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --editable '.[dev]'
	touch $@
