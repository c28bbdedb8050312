# Each target makes the virtual environment that it needs.
PYTHON ?= python3
SILERO = --no-deps silero-vad==6.3
BIN = .venv/bin
CONFORMANCE = PYTHONPATH=tools:tests $(BIN)/python -m conformance

.PHONY: demo test lint bench conformance modules fuzz

demo: .venv-demo/ready
	.venv-demo/bin/python examples/find_speech.py

test: lint
	$(BIN)/pytest -q -n auto $(ARGS)

lint: .venv/ready
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/peers
	cd benchmarks && ../$(BIN)/python compare.py $(ARGS)

conformance: .venv/ready
	$(CONFORMANCE) $(ARGS)

modules: .venv/ready
	$(CONFORMANCE) --corpora module_db $(ARGS)

fuzz: .venv/ready
	LAMPWORK_VERIFY=1 $(CONFORMANCE) --corpora fuzzer --seed $$(date +%s) --samples 200 $(ARGS)

.venv-demo/ready: pyproject.toml
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/pip install -q -e .
	.venv-demo/bin/pip install -q $(SILERO)
	touch $@

.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -e ".[torch,dev]"
	$(BIN)/pip install -q $(SILERO)
	touch $@

.venv/peers: .venv/ready benchmarks/requirements.txt
	$(BIN)/pip install -q -r benchmarks/requirements.txt
	$(BIN)/pip uninstall -q -y openvino-telemetry
	touch $@
