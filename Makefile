ifeq ($(OS),Windows_NT)
PYTHON ?= python
BIN := .venv/Scripts
else
PYTHON ?= python3
BIN := .venv/bin
endif
READY := .venv/installed
WIDGETS_7 := .venv/ipywidgets-7
PYTEST_NBMAKE := OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist worksteal --nbmake --overwrite

.PHONY: demo lab test lint notebooks html test-cuda test-colab test-families

demo: $(READY)
	$(BIN)/gdalab demo

lab: $(READY)
	$(BIN)/gdalab lab

test: lint $(WIDGETS_7)
	$(BIN)/python scripts/notebooks.py build
	$(PYTEST_NBMAKE) build/lessons tests
	$(BIN)/python scripts/notebooks.py compare
	PYTHONPATH=$(WIDGETS_7) $(BIN)/pytest -q tests/test_widgets.py

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

notebooks: $(READY)
	$(BIN)/ruff format -q notebooks
	$(BIN)/python scripts/notebooks.py build
	$(PYTEST_NBMAKE) build/lessons
	$(BIN)/python scripts/notebooks.py store
	$(BIN)/ruff format -q notebooks

html: $(READY)
	$(BIN)/pip install -q -e ".[docs]"
	$(BIN)/sphinx-build -q -c docs -d build/doctrees . html

# Needs no download.
test-cuda: $(READY)
	$(BIN)/python -c "import sys, torch; torch.cuda.is_available() or sys.exit('No CUDA GPU was found.')"
	$(BIN)/pytest -q -m cuda
	$(BIN)/gdalab bench --random-weights
	$(BIN)/python -m benchmarks.speed --random-weights --prior adm256

test-families: $(READY)
	GDALAB_ALL_FAMILIES=1 $(BIN)/pytest -q tests/test_families.py

test-colab:
	$(PYTHON) scripts/check_install.py

$(READY): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -e ".[dev]"
	touch $@

$(WIDGETS_7): | $(READY)
	$(BIN)/pip install -q --no-deps --target $@ ipywidgets==7.7.1 ipython_genutils
