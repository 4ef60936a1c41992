PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
MINIO := .tools/minio/bin/minio

# ONNX Runtime and OpenVINO report usage to their makers unless these are set.
export ORT_DISABLE_TELEMETRY := 1
export CI := true

.PHONY: install demo bench test lint lock

install: $(INSTALLED)

demo: $(INSTALLED)
	$(BIN)/python -m benchmarks resnet18

bench: $(INSTALLED)
	$(BIN)/python -m benchmarks
	$(BIN)/python -m benchmarks headline --threads 2
	$(BIN)/python -m benchmarks.depth
	$(BIN)/python -m benchmarks.reuse
	$(BIN)/python -m benchmarks.transfer

test: $(INSTALLED) $(MINIO)
	$(BIN)/pytest --numprocesses=2 --dist=loadfile

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

lock: $(INSTALLED)
	$(BIN)/uv pip compile --quiet --no-header --universal --python-version 3.11 \
		--group dev -o requirements.lock pyproject.toml

$(INSTALLED): pyproject.toml requirements.lock
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check -r requirements.lock -e .
	touch $@

$(MINIO): | $(INSTALLED)
	$(BIN)/python scripts/install_minio.py .tools/minio
