PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
FOLDER ?= engine/language
QUESTION ?= What is the limit on call depth?

.PHONY: demo test lint test-model test-cluster test-browser test-postgres test-ag-ui

# Answers QUESTION about FOLDER on the embedded model. Both are exported, so the shell never parses them.
demo: export DEMO_QUESTION := $(value QUESTION)
demo: export WORKSPACE := $(FOLDER)
demo: $(VENV)/.local
	@$(BIN)/engine run machines/guided_explorer.yaml --workspace "$$WORKSPACE" -- "$$DEMO_QUESTION"

# Needs no key and downloads no model.
test: $(VENV)/.dev
	$(BIN)/engine test machines stdlib_tools
	$(BIN)/pytest -q -n auto

lint: $(VENV)/.dev $(VENV)/.local
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Runs machines on a real, very small model, which it downloads.
test-model: $(VENV)/.dev $(VENV)/.local
	$(BIN)/pytest -q -m model

# Kills workers against a real Temporal server, which the tests start and stop. Needs `temporal` on the PATH.
test-cluster: $(VENV)/.dev
	$(BIN)/pytest -q -m cluster

# Drives the web page in the `chromium` on the PATH, or the browser that CHROMIUM names.
test-browser: $(VENV)/.dev $(VENV)/.browser-tests
	$(BIN)/pytest -q -m browser

# Queries a real PostgreSQL server, which the tests start and stop. Needs `pg_config` and the server's programs.
test-postgres: $(VENV)/.dev
	$(BIN)/pytest -q -m postgres

# Runs the official AG-UI client against a real server. Needs Node.js 26 and npm.
test-ag-ui: $(VENV)/.dev
	npm ci --silent --prefix tests/serve/chat/ag_ui_client
	$(BIN)/pytest -q -m npm

$(VENV)/pyvenv.cfg:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 15) and "engine needs Python 3.15 or later: try make PYTHON=python3.15")'
	$(PYTHON) -m venv $(VENV)

# One stamp file for each installed extra.
$(VENV)/.%: pyproject.toml | $(VENV)/pyvenv.cfg
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	@touch $@
