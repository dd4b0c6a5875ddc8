# Every target does its own set-up, in .venv. After `make setup`, only `bench` and `test-systemd`
# need the network.

NEW_ENOUGH := import sys; sys.exit(sys.version_info < (3, 11))
PYTHON ?= $(shell for python in python3 python3.14 python3.13 python3.12 python3.11; do \
	$$python -c '$(NEW_ENOUGH)' 2>/dev/null && { echo $$python; exit; }; done; echo python3)
VENV := .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt
# The tests start hundreds of processes, and without cached bytecode each compiles the package.
PYTEST := env -u PYTHONDONTWRITEBYTECODE $(BIN)/python -m pytest --dist worksteal

.PHONY: help demo quick test test-systemd bench lint setup clean
.NOTPARALLEL:

help:
	@echo 'make demo    watch the daemon heal a pretend fleet    (ARGS="lost-head --web")'
	@echo 'make quick   run the tests that need no process, server or long wait'
	@echo 'make test    run all the tests                        (ARGS="tests/ssh -x")'
	@echo 'make test-systemd   install the service under a real systemd, in a sandbox (as root)'
	@echo 'make bench   measure speed against targets and peers  (ARGS="peers guest")'
	@echo 'make lint    check style, types and import layers'
	@echo 'make setup   install all that these need, in $(VENV)'
	@echo 'make clean   remove $(VENV) and the caches'

demo: $(VENV)/.runtime
	@$(BIN)/fleetwatch demo $(ARGS)

quick: $(VENV)/.dev
	$(PYTEST) -n auto --maxprocesses 8 -m 'not slow' $(ARGS)

# More workers than cores, since the slow tests mostly wait.
test: $(VENV)/.dev
	$(PYTEST) -n 4 $(ARGS)

test-systemd: $(VENV)/.dev
	tests/systemd/booted/run

bench: $(VENV)/.bench
	@$(BIN)/python -m benchmarks $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

setup: $(VENV)/.dev

clean:
	rm -rf $(VENV) build dist .*_cache .hypothesis

# Each stamp is written last, so a step that fails or is interrupted runs again.
$(VENV)/.created:
	@$(PYTHON) -c '$(NEW_ENOUGH)' 2>/dev/null || { \
		echo "fleetwatch needs Python 3.11 or later, and $(PYTHON) is older or missing." \
			"Name another: make $(MAKECMDGOALS) PYTHON=/path/to/python3.11" >&2; exit 1; }
	@$(PYTHON) -c 'import ensurepip, venv' 2>/dev/null || { \
		echo "$(PYTHON) cannot make a virtual environment." \
			"On Debian and Ubuntu: sudo apt install python3-venv" >&2; exit 1; }
	@$(PYTHON) -m venv $(VENV)
	@touch $@

$(VENV)/.runtime: $(VENV)/.created pyproject.toml constraints.txt
	@echo "Installing fleetwatch in $(VENV) ..."
	@$(INSTALL) --editable .
	@touch $@

$(VENV)/.dev: $(VENV)/.created pyproject.toml constraints.txt
	@echo "Installing fleetwatch and its test tools in $(VENV) ..."
	@$(INSTALL) --editable '.[dev]'
	@touch $(VENV)/.runtime $@

$(VENV)/.bench: $(VENV)/.created pyproject.toml constraints.txt
	@echo "Installing fleetwatch and its peers in $(VENV) ..."
	@$(INSTALL) --editable '.[bench]'
	@touch $(VENV)/.runtime $@
