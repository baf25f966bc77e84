PYTHON ?= python3
DEST = ~/work/tf-loss
BOOK_PYTHON = .venv/bin/python
FULL_PYTHON = .venv-full/bin/python

# Paths are passed as environment variables, so they may contain spaces and quotes.
export DEST FILE FROM
export NO_MKDOCS_2_WARNING = 1
export PIP_DISABLE_PIP_VERSION_CHECK = 1

.PHONY: help tangle untangle sync report serve submit check starter \
	test test-book lint bench clean check-python
.NOTPARALLEL:

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "  make %-10s %s\n", $$1, $$2 }' Makefile

tangle: check-python ## Extract loss.py and the other modules from the chapters
	@"$(PYTHON)" tangle.py

untangle: check-python ## Copy manual edits of those modules into both editions
	@"$(PYTHON)" tangle.py --untangle

sync: check-python ## Copy one edition's code to the other (FROM=ko or FROM=ja)
	@case $$FROM in ko | ja) ;; *) echo "FROM must be ko or ja, got '$$FROM'. Example: make sync FROM=ko" >&2; exit 2 ;; esac
	@"$(PYTHON)" tangle.py --sync "$$FROM"

# The reports do not require pip, so they are written before the setup, which may fail.
report: PRE_SETUP_COMMAND = PYTHONPATH=docs "$(PYTHON)" -B -m bookbuild.reports
report: SETUP_ERROR_PREFIX = The two reports are written, and `make submit` works. Only the site
report: tangle .venv/ready ## Build site/, loss_report.md and loss_report.json
	@"$(BOOK_PYTHON)" -m mkdocs build
	@echo "Read site/index.html (Korean) or site/ja/index.html (Japanese)."

serve: tangle .venv/ready ## Serve the book with live reload (PORT=8000)
	@"$(BOOK_PYTHON)" -m mkdocs serve --livereload --dev-addr 127.0.0.1:$(or $(PORT),8000)

starter: FILE = mine/loss.py
starter: check-python ## Generate a loss.py with stubs to implement (FILE=mine/loss.py)
	@"$(PYTHON)" docs/selfcheck --starter "$$FILE"

check submit: FILE = $(or $(wildcard mine/loss.py),loss.py)
check: check-python ## Grade a loss.py step by step (FILE=mine/loss.py, else the book's)
	@"$(PYTHON)" docs/selfcheck "$$FILE"

submit: check-python ## Copy that file and its reports to the grader's directory (DEST=~/work/tf-loss)
	@"$(PYTHON)" docs/selfcheck --submit "$$FILE" "$${DEST:?must be a directory path}"

test: .venv-full/ready ## Run every test (installs torch)
	"$(FULL_PYTHON)" -m pytest

test-book: .venv/ready-to-test ## Run the tests that do not require torch
	"$(BOOK_PYTHON)" -m pytest --ignore tests/evaluator

lint: .venv-full/ready ## Run ruff and mypy, and fail if a tangled file is stale
	"$(FULL_PYTHON)" tangle.py --check
	"$(FULL_PYTHON)" -m ruff check
	"$(FULL_PYTHON)" -m ruff format --check
	"$(FULL_PYTHON)" -m mypy --strict

bench: .venv-full/ready ## Rerun the benchmarks in docs/records/ (ONLY=name for one)
	PYTHONPATH=docs "$(FULL_PYTHON)" -m benchmarks $(ONLY)

clean: ## Remove the site, the caches and the virtual environments
	rm -rf site build dist *.egg-info .venv .venv-full .venv-tools .mypy_cache .pytest_cache
	find . \( -name __pycache__ -o -name .ruff_cache \) -prune -exec rm -rf {} +

# $(call require_python,9) fails with an error message unless $(PYTHON) is 3.9 or newer.
require_python = { "$(PYTHON)" -c 'import sys; sys.exit(sys.version_info < (3, $1))' 2> /dev/null || { \
  echo "$(PYTHON) is missing or older than 3.$1. Set PYTHON to another interpreter:" \
    "make $(MAKECMDGOALS) PYTHON=python3.15" >&2; false; }; }

check-python:
	@$(call require_python,9)

# The stamp file `ready` is written last, so an interrupted setup recreates the environment.
# So does a change of requirements, which may need a newer Python than the environment has.
SETUP_ERROR_PREFIX = This command
.venv/ready: docs/requirements.txt
.venv-full/ready: tests/requirements.txt docs/requirements.txt
.venv/ready .venv-full/ready:
	@$(PRE_SETUP_COMMAND)
	@echo "Setting up $(@D) ..."
	@$(call require_python,15) && \
	"$(PYTHON)" -m venv --clear $(@D) && \
	$(@D)/bin/python -m pip install --quiet $(addprefix --requirement ,$^) || { \
	  echo '$(SETUP_ERROR_PREFIX) needs Python 3.15, pip and, once, the network.' >&2; exit 1; }
	@touch $@

.venv/ready-to-test: .venv/ready tests/requirements.txt
	@$(@D)/bin/python -m pip install --quiet --constraint tests/requirements.txt \
	  mypy playwright pytest ruff selenium
	@touch $@
