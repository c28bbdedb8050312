# Each target makes the virtual environment that it needs.
PYTHON ?= python3
SILERO = --no-deps silero-vad==6.3
BIN = .venv/bin
# The release that `make test` uses, and the others that `make test-torches` does.
TORCH = torch==2.13.0
OTHER_TORCHES = 2.9.1 2.14.1 newest
CONFORMANCE = PYTHONPATH=tools:tests $(BIN)/python -m conformance

.PHONY: demo docs test test-all test-torches lint bench conformance modules fuzz libraries emulated

demo: .venv-demo/ready
	.venv-demo/bin/python examples/find_speech.py

test: lint
	$(BIN)/python -m compileall -q src
	$(BIN)/pytest -q -n auto --quick $(ARGS)

test-all: lint
	$(BIN)/pytest -q -n auto $(ARGS)

test-torches: $(OTHER_TORCHES:%=test-torch-%)

# For example `make test-torch-2.10.0`. Each environment holds PyPI's usual wheel, of several GB.
test-torch-%:
	$(PYTHON) -m venv .venv-torch-$*
	.venv-torch-$*/bin/pip install -q --upgrade torch$(if $(filter newest,$*),,==$*) -e ".[dev]"
	.venv-torch-$*/bin/pip install -q $(SILERO)
	.venv-torch-$*/bin/pytest -q -n auto $(ARGS)

lint: .venv/ready
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/ready
	$(BIN)/python tools/api_reference.py > docs/api.md

bench: .venv/peers
	cd benchmarks && ../$(BIN)/python compare.py $(ARGS)

conformance: .venv/ready
	$(CONFORMANCE) $(ARGS)

modules: .venv/ready
	$(CONFORMANCE) --corpora module_db $(ARGS)

fuzz: .venv/ready
	LAMPWORK_VERIFY=1 $(CONFORMANCE) --corpora fuzzer --seed $$(date +%s) --samples 200 $(ARGS)

# On x86-64 Linux. docs/platforms.md lists the programs that it needs.
emulated: .venv-demo/ready
	.venv-demo/bin/pip install -q uv
	.venv-demo/bin/python tools/emulated.py $(ARGS)

libraries: .venv-libraries/ready
	PYTHONPATH=tools .venv-libraries/bin/python -m libraries $(ARGS)

.venv-demo/ready: pyproject.toml
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/pip install -q -e .
	.venv-demo/bin/pip install -q $(SILERO)
	touch $@

.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q $(TORCH) -e ".[torch,dev]"
	$(BIN)/pip install -q $(SILERO)
	touch $@

.venv/peers: .venv/ready benchmarks/requirements.txt
	$(BIN)/pip install -q -r benchmarks/requirements.txt
	$(BIN)/pip uninstall -q -y openvino-telemetry
	touch $@

# torchvision needs PyPI's usual wheel of torch, so this takes about 6 GB.
.venv-libraries/ready: pyproject.toml tools/libraries/requirements.txt
	$(PYTHON) -m venv .venv-libraries
	.venv-libraries/bin/pip install -q -r tools/libraries/requirements.txt -e .
	touch $@
