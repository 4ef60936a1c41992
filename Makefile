PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
SERVERS := .tools/servers/installed
PROGRAMS := .tools/programs/installed
BOARD := .tools/aarch64/python
GPU_INSTALLED := .tools/gpu/installed
DROP_IN := .tools/drop-in/installed
NNCF := .tools/nncf/installed
PYTORCH := .tools/pytorch/installed
C_SOURCES := $(wildcard sdk/tunery/native/src/*.[ch] tests/runtime/*.c) \
	$(wildcard $(addprefix compiler/tunery_compiler/packing/bundled/,*.cc *.h))
EXPORT := HF_HUB_DISABLE_TELEMETRY=1 .tools/pytorch/bin/python -Wignore

# ONNX Runtime and OpenVINO report usage to their makers unless these are set.
export ORT_DISABLE_TELEMETRY := 1
export CI := true

.PHONY: install tools servers programs board demo bench bench-precision bench-decoders bench-drop-in bench-load bench-gpu gpu-bundles test test-all conformance test-mxnet mxnet-fixtures pytorch-models decoders lint lock

install: $(INSTALLED)

tools: servers programs board

servers: $(SERVERS)

programs: $(PROGRAMS)

board: $(BOARD)

demo: $(INSTALLED)
	$(BIN)/python -m benchmarks resnet18 --keep build

bench: $(INSTALLED) pytorch-models bench-precision bench-decoders bench-drop-in
	$(BIN)/python -m benchmarks --against 551f237
	$(BIN)/python -m benchmarks.algorithms resnet18 mobilenet_v2 vit_b16
	$(BIN)/python -m benchmarks headline --threads 2
	$(BIN)/python -m benchmarks.quantised
	$(BIN)/python -m benchmarks.open_sizes
	$(BIN)/python -m benchmarks.optimised
	$(BIN)/python -m benchmarks.speech
	$(BIN)/python -m benchmarks.serving
	$(BIN)/python -m benchmarks.small_calls
	$(BIN)/python -m benchmarks.cliffs
	$(BIN)/python -m benchmarks.depth
	$(BIN)/python -m benchmarks.reuse
	$(BIN)/python -m benchmarks.transfer
	$(BIN)/python -m benchmarks.workers
	$(BIN)/python scripts/mxnet_cases.py --full .tools/mxnet-models
	$(BIN)/python -m benchmarks.twin .tools/mxnet-models/zoo_resnet18_v1
	$(BIN)/python -m benchmarks.exports .tools/pytorch-models

bench-precision: $(INSTALLED) $(NNCF)
	$(BIN)/python -m benchmarks.precision

bench-decoders: $(INSTALLED) decoders
	$(BIN)/python -m benchmarks.decoders .tools/decoders/*

bench-drop-in: $(DROP_IN)
	.tools/drop-in/bin/python -m benchmarks.drop_in

bench-load: $(INSTALLED) $(SERVERS)
	$(BIN)/python -m benchmarks.load
	$(BIN)/python -m benchmarks.load --embedded
	$(BIN)/python -m benchmarks.paused

bench-gpu: $(GPU_INSTALLED)
	.tools/gpu/bin/python -m benchmarks.gpu

gpu-bundles: $(PYTORCH)
	$(EXPORT) -P benchmarks/pytorch_gpu.py export build/gpu
	for model in build/gpu/*; do for precision in float32 float16; do \
		$(BIN)/tunery compile $$model/model.onnx -o build/gpu-artifact --target cuda-sm90 --precision $$precision \
		&& mkdir -p $$model/$$precision && tar -xf build/gpu-artifact/bundle.tar.gz -C $$model/$$precision \
		|| exit; done; done

test: CHOICE := -m "not exhaustive"
test test-all: $(INSTALLED) tools
	@# Tests start hundreds of processes, which may be set to write no bytecode themselves.
	$(BIN)/python -m compileall -q sdk common formats compiler storage worker api cli
	$(BIN)/pytest --numprocesses=3 --dist=loadfile --no-loadscope-reorder $(CHOICE)

conformance: $(INSTALLED)
	$(BIN)/python -m tests.conformance

pytorch-models: $(PYTORCH)
	$(EXPORT) tests/exporter/models.py .tools/pytorch-models
	$(EXPORT) tests/exporter/detectors.py .tools/pytorch-models

decoders: $(PYTORCH)
	$(EXPORT) tests/exporter/decoders.py .tools/decoders

mxnet-fixtures: $(INSTALLED)
	$(BIN)/python scripts/mxnet_cases.py tests/mxnet_models/cases.tar.xz

test-mxnet: $(INSTALLED)
	$(BIN)/python scripts/mxnet_cases.py --full .tools/mxnet-models
	MXNET_CASES=.tools/mxnet-models $(BIN)/pytest tests/mxnet_models/test_against_mxnet.py

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(C_SOURCES)
	$(BIN)/mypy
	$(BIN)/lint-imports

lock: $(INSTALLED)
	$(BIN)/uv pip compile --quiet --no-header --universal --python-version 3.11 \
		--group dev --extra cuda -o requirements.lock pyproject.toml
	$(BIN)/uv pip compile --quiet --no-header --python-version 3.11 --no-emit-package opencv-python \
		-o tests/oracle/requirements.lock tests/oracle/requirements.in
	$(BIN)/uv pip compile --quiet --no-header --python-version 3.11 \
		-o tests/exporter/requirements.lock tests/exporter/requirements.in
	$(BIN)/uv pip compile --quiet --no-header --python-version 3.11 --constraints requirements.lock \
		-o benchmarks/gpu-requirements.lock benchmarks/gpu-requirements.in
	$(BIN)/uv pip compile --quiet --no-header --python-version 3.11 --constraints requirements.lock \
		-o benchmarks/nncf-requirements.lock benchmarks/nncf-requirements.in
	$(BIN)/uv pip compile --quiet --no-header --python-version 3.11 --constraints requirements.lock \
		--no-emit-package opencv-python \
		-o benchmarks/drop-in-requirements.lock benchmarks/drop-in-requirements.in

$(INSTALLED): pyproject.toml requirements.lock
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check --constraint requirements.lock uv
	$(BIN)/uv pip install --quiet --python .venv --compile-bytecode -r requirements.lock -e .
	touch $@

# ONNX Runtime's two builds have the same files, so the one for GPUs needs its own environment.
$(GPU_INSTALLED): $(INSTALLED) benchmarks/gpu-requirements.lock
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python .tools/gpu
	$(BIN)/uv pip install --quiet --python .tools/gpu --compile-bytecode -r requirements.lock -e .
	$(BIN)/uv pip uninstall --quiet --python .tools/gpu onnxruntime
	$(BIN)/uv pip install --quiet --python .tools/gpu -r benchmarks/gpu-requirements.lock
	touch $@

$(DROP_IN): $(INSTALLED) benchmarks/drop-in-requirements.lock
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python .tools/drop-in
	$(BIN)/uv pip install --quiet --python .tools/drop-in --compile-bytecode -r requirements.lock -e .
	$(BIN)/uv pip install --quiet --python .tools/drop-in --no-deps -r benchmarks/drop-in-requirements.lock
	touch $@

# NNCF would hold NumPy back.
$(NNCF): benchmarks/nncf-requirements.lock | $(INSTALLED)
	$(BIN)/uv venv --quiet --clear --python=3.11 .tools/nncf
	$(BIN)/uv pip install --quiet --python .tools/nncf -r benchmarks/nncf-requirements.lock
	touch $@

$(PYTORCH): tests/exporter/requirements.lock | $(INSTALLED)
	$(BIN)/uv venv --quiet --python=3.11 --allow-existing .tools/pytorch
	$(BIN)/uv pip install --quiet --python .tools/pytorch -r tests/exporter/requirements.lock
	touch $@

$(SERVERS): scripts/install_servers.py | $(INSTALLED)
	$(BIN)/python scripts/install_servers.py .tools/servers
	touch $@

$(PROGRAMS): scripts/install_programs.py scripts/debian.py | $(INSTALLED)
	$(BIN)/python -m scripts.install_programs .tools/programs
	touch $@

$(BOARD): requirements.lock scripts/install_board.py scripts/debian.py | $(INSTALLED)
	$(BIN)/python -m scripts.install_board .tools/aarch64
