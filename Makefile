PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
MINIO := .tools/minio/bin/minio

# ONNX Runtime and OpenVINO report usage to their makers unless these are set.
export ORT_DISABLE_TELEMETRY := 1
export CI := true

.PHONY: install demo bench test test-mxnet mxnet-fixtures lint lock

install: $(INSTALLED)

demo: $(INSTALLED)
	$(BIN)/python -m benchmarks resnet18

bench: $(INSTALLED)
	$(BIN)/python -m benchmarks
	$(BIN)/python -m benchmarks headline --threads 2
	$(BIN)/python -m benchmarks.depth
	$(BIN)/python -m benchmarks.reuse
	$(BIN)/python -m benchmarks.transfer
	$(BIN)/python scripts/mxnet_cases.py --full .tools/mxnet-models
	$(BIN)/python -m benchmarks.twin .tools/mxnet-models/zoo_resnet18_v1

test: $(INSTALLED) $(MINIO)
	$(BIN)/pytest --numprocesses=2 --dist=loadfile --no-loadscope-reorder

mxnet-fixtures: $(INSTALLED)
	$(BIN)/python scripts/mxnet_cases.py tests/mxnet_models/cases.tar.xz

test-mxnet: $(INSTALLED)
	$(BIN)/python scripts/mxnet_cases.py --full .tools/mxnet-models
	MXNET_CASES=.tools/mxnet-models $(BIN)/pytest tests/mxnet_models/test_against_mxnet.py

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

lock: $(INSTALLED)
	$(BIN)/uv pip compile --quiet --no-header --universal --python-version 3.11 \
		--group dev -o requirements.lock pyproject.toml
	$(BIN)/uv pip compile --quiet --no-header --python-version 3.11 --no-emit-package opencv-python \
		-o tests/oracle/requirements.lock tests/oracle/requirements.in

$(INSTALLED): pyproject.toml requirements.lock
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check -r requirements.lock -e .
	touch $@

$(MINIO): | $(INSTALLED)
	$(BIN)/python scripts/install_minio.py .tools/minio
