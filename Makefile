PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed

.PHONY: demo test lint

demo: $(READY)
	$(BIN)/python -m framekiln.cli.demo tests/fixtures out

test: $(READY)
	$(BIN)/pytest -n 2 --dist loadgroup

# mypy wants the package's folder to bear its name, which a checkout need not.
lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	link=$$(mktemp -d) && trap 'rm -r "$$link"' EXIT && ln -s "$$PWD" "$$link/framekiln" && \
		MYPYPATH=$$link $(BIN)/mypy -p framekiln

$(READY): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@
