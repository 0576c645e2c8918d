PYTHON ?= python3
PIP_FLAGS ?=
BIN := .venv/bin
# Each marks that .venv has an extra.
BUILD := .venv/.build-extra
DEV := .venv/.dev-extra
CLIENTS := .venv/clients
CLIENT_LIST := tests/runtime/server/clients/requirements.txt
PYTEST := $(BIN)/pytest -n 2 --dist loadgroup
INSTALL := install --quiet --no-compile
# Where pip compiles no bytecode, Python must keep its own, or every process would compile torch's source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo check test lint test-install clients

demo: $(BUILD)
	$(BIN)/python -m framekiln.cli.demo tests/fixtures out

# For everyday work: lint, and the tests that compile nothing.
check: lint
	$(PYTEST) -m 'not (compiles or slow or gpu)'

test: $(DEV)
	$(PYTEST)

# mypy wants the package's folder to bear its name, which a checkout need not.
lint: $(DEV)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	link=$$(mktemp -d) && trap 'rm -r "$$link"' EXIT && ln -s "$$PWD" "$$link/framekiln" && \
		MYPYPATH=$$link $(BIN)/mypy -p framekiln

# The wheel in a fresh environment, with no extra: one could cap a base dependency, and so hide a fault.
# It starts with links to the torch that is here, and the eager upgrade then chooses every version as a new install would.
test-install: $(DEV)
	fresh=$$(mktemp -d "$$PWD/.venv/plain.XXXXXX") && trap 'rm -r "$$fresh"' EXIT && \
		$(BIN)/python -P -m build --quiet --outdir "$$fresh" . && \
		$(BIN)/python -m venv --without-pip "$$fresh/venv" && \
		$(BIN)/python -P .ci/lend_torch.py "$$fresh/venv" && \
		$(BIN)/pip --python "$$fresh/venv" $(INSTALL) --upgrade --upgrade-strategy eager "$$fresh"/*.whl && \
		"$$fresh/venv/bin/python" -I .ci/plain_install.py tests/fixtures "$$fresh"

# Pipecat, LiveKit and others, which the server's tests run if they are here. They pin versions, so they live apart.
clients: $(CLIENTS)/.installed

$(CLIENTS)/.installed: $(CLIENT_LIST)
	$(PYTHON) -m venv --clear $(CLIENTS)
	$(CLIENTS)/bin/pip $(INSTALL) --no-deps --requirement $<
	touch $@

$(BUILD): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet $(PIP_FLAGS) --editable '.[build]'
	touch $@

$(DEV): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet $(PIP_FLAGS) --editable '.[dev]'
	touch $@ $(BUILD)
