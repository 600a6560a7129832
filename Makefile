PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test lint gpu

install: .venv/requirements.txt

demo: .venv/requirements.txt
	$(BIN)/python demo.py

test: .venv/requirements-dev.txt
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n auto --maxprocesses 4 --dist loadfile

lint: .venv/requirements-dev.txt
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy *.py mgdat_kit benchmarks

# The GPU's tests, then its table of timings; PEER="COMMAND" replaces torchvision as the peer.
gpu: .venv/requirements-dev.txt
	$(BIN)/python -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'PyTorch sees no GPU')"
	$(BIN)/python -m pytest -q tests/test_gpu.py
	$(BIN)/python benchmarks/compare.py $(if $(PEER),--peer "$(PEER)")

# A copy of each list of requirements records that it is installed.
.venv/%.txt: %.txt requirements.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q -r $<
	cp $< $@
