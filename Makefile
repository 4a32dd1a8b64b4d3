PYTHON ?= python3
BIN := .venv/bin

.PHONY: setup run test test-slow lint bench

setup: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

# The libraries that the benchmarks compare with.
.venv/.peers: .venv/.installed
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[bench]'
	touch $@

run: setup
	$(BIN)/python -m expt.run $(ARGS)

# Idle OpenMP threads would otherwise spin on another test's core.
PYTEST := OMP_WAIT_POLICY=PASSIVE $(BIN)/python -m pytest

# Three processes on two cores, as the tests of time-outs mostly wait.
test: setup
	$(PYTEST) --numprocesses 3 --dist loadfile -m 'not slow' $(ARGS)

# Real data, many ranks and kills, the wheel, the manual's commands, SLURM, MPI and published weights.
# Each skips, saying why, where it lacks its program, its data or the hub.
test-slow: setup
	$(PYTEST) --numprocesses 2 --dist loadgroup -m slow $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The table of docs/performance.md. Needs ModelNet40 and ModelNet10 under $EXPT_DATA, and an idle machine.
bench: .venv/.peers
	$(BIN)/python -m benchmarks $(ARGS)
