PYTHON ?= python3
BIN := .venv/bin
# Tests on real scans run when DATA names the folder that holds them.
DATA ?= $(wildcard ../shared/data)

.PHONY: setup demo test lint anatomy

setup: .venv/installed

.venv/installed: pyproject.toml setup.py constraints-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints-dev.txt -e ".[dev]"
	touch $@

demo: setup
	$(BIN)/pcaunet_demo -o demo

test: setup
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist loadfile $(if $(DATA),--data=$(DATA))

# Retrains the bundled model, in an hour or more of one core. Run it again to continue.
anatomy: setup
	$(BIN)/pcaunet_plan -i "$(DATA)/promise12/all_with_zones.csv" -o run/anatomy --preset anatomy
	$(BIN)/pcaunet_train -i run/anatomy --fold all
	cp -R run/anatomy/model/. pcaunet/bundled/

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p pcaunet
	$(BIN)/lint-imports
