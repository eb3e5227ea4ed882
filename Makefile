PYTHON ?= python3
BOARD_PYTHON ?= python3.8
ENGINE ?= ansor
# The two engines' TVMs have one import name, so each has an environment.
VENV := $(if $(filter ansor,$(ENGINE)),.venv,.venv-$(ENGINE))
BIN := $(VENV)/bin
INSTALLED := $(VENV)/installed
TEACHER = host/tkd_host/shipped/$(KIND)-teacher.safetensors
# The tests start hundreds of processes, and each would compile the sources again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test test-quick test-engine test-gpu test-cross test-systemd test-board test-wheel check gpu-check bench bench-arm bench-arm-code bench-builders bench-light bench-exported bench-fleet bench-gpu bench-gpu-space bench-headline bench-limits bench-narrow bench-native bench-metaschedule bench-cost-models bench-pools bench-student bench-models bench-operators bench-speed bench-quick bench-transfer gpu-library library shipped shipped-gpu
.DELETE_ON_ERROR:

ifeq ($(filter ansor metaschedule,$(ENGINE)),)
$(error ENGINE is '$(ENGINE)'; give ansor or metaschedule)
endif

install: $(INSTALLED)

$(INSTALLED): setup.cfg constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet -c constraints.txt -e '.[cpu,host,$(ENGINE),dev,bench]'
	touch $@

build/%.onnx: bench/networks.py | $(INSTALLED)
	$(BIN)/python bench/networks.py $* $@

demo: build/resnet18.onnx $(INSTALLED)
	$(BIN)/tkd tune $< --out build/demo$(VENV:.venv%=%) --minutes 4.5

test: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist worksteal --ignore-glob 'tests/test_gpu_*.py' --ignore tests/cross

# Whole GPU jobs, on PoCL, under Oclgrind and on emulated CUDA. They take minutes, and need those tools.
test-gpu: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist worksteal tests/test_gpu_*.py

# The oldest C library for 64-bit Arm, on which the tests load cross-compiled libraries.
build/glibc-2.17:
	micromamba create -qy -p "$(CURDIR)/$@" -c conda-forge sysroot_linux-aarch64=2.17

# An Arm Python for qemu, with the light agent's packages, and apart from them TVM's.
build/arm-python/installed build/arm-python/tvm-installed: build/arm-python/%: setup.cfg constraints.txt | $(INSTALLED)
	$(BIN)/python bench/rigs/arm.py $(if $(filter tvm-%,$*),tvm,light)
	touch $@

# Compiling and building for boards, under qemu. They need a cross compiler too.
test-cross: build/glibc-2.17 build/arm-python/installed $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist worksteal tests/cross $(CROSS_OPTIONS)

# The installer and the services, under a real systemd in a container. It needs root.
test-systemd: $(INSTALLED)
	tests/systemd/run $(VENV)

# Those that take seconds: they start no job, train no model and build no kernel with TVM.
test-quick: $(INSTALLED)
	$(BIN)/pytest -n 2 --dist worksteal -m 'not engine' tests/core tests/agent tests/host/serving tests/host/storage

# Those that depend on the engine.
test-engine: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist worksteal -m engine

# What a board with JetPack 4 has: Python 3.8 and ONNX Runtime 1.11, and here neither TVM nor torch.
build/board/installed: setup.cfg
	$(BOARD_PYTHON) -m venv build/board
	build/board/bin/pip install --quiet -e . onnxruntime==1.11.0 hypothesis psutil pytest scipy
	touch $@

test-board: build/board/installed
	build/board/bin/pytest tests/core tests/agent

test-wheel:
	tests/wheel.sh $(PYTHON)

# mypy's cache can hide an error that a new machine finds.
check: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --cache-dir /dev/null

# DEVICE is the GPU that the candidates are chosen for: tx2 unless it is given.
gpu-check: $(INSTALLED)
	$(BIN)/python bench/gpu/pack.py $(if $(DEVICE),--device $(DEVICE))

bench: build/resnet18.onnx $(INSTALLED)
	$(BIN)/python bench/speed/rates.py $< --out build/bench

BENCHMARK_NETWORKS := $(foreach name,resnet18 mobilenet-v2 mobilenet-v3 minilm,build/$(name).onnx)

# MODELS is the folder of public models that docs/benchmarks.md describes.
bench-arm: $(BENCHMARK_NETWORKS) $(INSTALLED)
	PYTHONPATH=bench/rigs $(BIN)/python bench/arm/boards.py $(BENCHMARK_NETWORKS) $(if $(MODELS),$(MODELS)/fastestdet.onnx)

bench-arm-code: $(BENCHMARK_NETWORKS) $(INSTALLED)
	$(BIN)/python bench/arm/inner_loops.py $(BENCHMARK_NETWORKS)

bench-builders: build/arm-python/installed build/arm-python/tvm-installed
	PYTHONPATH=bench/rigs $(BIN)/python bench/arm/builders.py

bench-light: build/resnet18.onnx $(INSTALLED)
	PYTHONPATH=bench/rigs $(BIN)/python bench/arm/light.py $< --python $(BOARD_PYTHON)

bench-speed: $(INSTALLED)
	$(BIN)/python bench/speed/compare.py

bench-metaschedule: build/resnet18.onnx
	$(MAKE) install ENGINE=metaschedule
	.venv-metaschedule/bin/python bench/speed/compare_metaschedule.py
	.venv-metaschedule/bin/python bench/gpu/orin_limits.py $<

bench-models: $(INSTALLED)
	$(BIN)/pip install --quiet -c constraints.txt transformers
	$(BIN)/python bench/models/table.py

# MODELS is the folder of published files that docs/models.md describes.
bench-exported: $(INSTALLED)
	$(BIN)/pip install --quiet -c constraints.txt onnxscript
	$(BIN)/python bench/models/table.py --exported $(if $(MODELS),--models $(MODELS))

bench-operators: $(INSTALLED)
	$(BIN)/python bench/models/operators.py

bench-quick: $(INSTALLED)
	$(BIN)/python bench/speed/compare.py --quick

bench-fleet: build/resnet18.onnx build/mobilenet-v2.onnx $(INSTALLED)
	PYTHONPATH=bench/rigs $(BIN)/python bench/fleet/faults.py
	PYTHONPATH=bench/rigs $(BIN)/python bench/fleet/load.py
	PYTHONPATH=bench/rigs $(BIN)/python bench/fleet/idle.py $(filter %.onnx,$^)

bench-limits: build/resnet18.onnx $(INSTALLED)
	$(BIN)/python bench/limits/memory.py
	$(BIN)/python bench/limits/import_time.py
	$(BIN)/python bench/limits/busy_records.py $<

# The peers' dependencies include usage reporting, and they run without them.
$(VENV)/peers: $(INSTALLED)
	$(BIN)/pip install --quiet --no-deps -c constraints.txt openvino mnn ncnn pnnx
	touch $@

# MODELS is the folder of public models that docs/benchmarks.md describes.
bench-headline: $(VENV)/peers
	$(MAKE) install ENGINE=metaschedule
	PYTHONPATH=bench/rigs $(BIN)/python bench/headline.py $(if $(MODELS),--models $(MODELS)) --metaschedule .venv-metaschedule/bin/python

# BFLOAT16=1 adds that type, on a processor that has it.
bench-narrow: $(VENV)/peers
	$(MAKE) install ENGINE=metaschedule
	PYTHONPATH=bench:bench/rigs $(BIN)/python bench/narrow/latencies.py $(if $(MODELS),--models $(MODELS)) \
		--metaschedule .venv-metaschedule/bin/python $(if $(BFLOAT16),--bfloat16)

bench-native: $(VENV)/peers
	PYTHONPATH=bench/rigs $(BIN)/python bench/native/measure.py

bench-gpu: build/resnet18.onnx build/mobilenet-v2.onnx $(INSTALLED)
	$(BIN)/python bench/gpu/rounds.py
	$(BIN)/python bench/gpu/compile.py
	$(BIN)/python bench/gpu/opencl_jobs.py $(filter %.onnx,$^) --out build/opencl-$(ENGINE)

# RECORDS is the folder of GPU logs that docs/shipped-models.md describes.
bench-gpu-space: $(INSTALLED)
	for table in space estimates; do PYTHONPATH=data $(BIN)/python bench/gpu/$$table.py $(RECORDS) || exit; done

bench-transfer: $(INSTALLED)
	$(BIN)/python bench/transfer/run.py $(RECORDS)

bench-cost-models: $(INSTALLED)
	$(BIN)/python bench/speed/cost_models.py

# It replaces the stored pools with this machine's.
bench-pools: $(INSTALLED)
	PYTHONPATH=bench:data $(BIN)/python bench/student/measure_pools.py

# With RECORDS, a GPU is replayed too.
bench-student: $(INSTALLED)
	PYTHONPATH=bench/gpu:data $(BIN)/python bench/student/curves.py $(if $(RECORDS),--records $(RECORDS))
	PYTHONPATH=bench:bench/rigs $(BIN)/python bench/student/searches.py

library: $(INSTALLED)
	$(BIN)/python data/best.py $(foreach kind,tilings tilings-avx512 tilings-int8 pools-avx512,data/cpu-$(kind).json.gz)

# The public GPU records, less the layers that the benchmark networks have at another batch or image size.
GPUS := v100 k80 mi50
TWINS := 3_230_230_64_7_7_2 64_56_56_64_3_3_1 128_28_28_128_3_3_1 256_14_14_256_3_3_1 512_7_7_512_3_3_1 \
	256_56_56_512_1_1_2 96_165_165_5_5_2 672_11_11_3_3_1 672_11_11_5_5_1 672_21_21_5_5_2
gpu_logs = $(filter-out $(foreach twin,$(TWINS),%_128_$(twin).json.gz),$(sort $(wildcard $(RECORDS)/$(1)/*.json.gz)))

gpu-library: $(INSTALLED)
	@$(BIN)/python data/gpu_schedules.py $(foreach gpu,$(GPUS),$(call gpu_logs,$(gpu)))

shipped: library
shipped: KIND := cpu
shipped: LOGS := $(foreach log,$(sort $(wildcard data/cpu-*.json.gz)),$(log:data/cpu-%.json.gz=%)=$(log))
shipped-gpu: KIND := gpu
shipped-gpu: gpu-library
shipped-gpu: LOGS = $(foreach gpu,$(GPUS),$(addprefix $(gpu)=,$(call gpu_logs,$(gpu)) $(RECORDS)/other-operators/$(gpu)))
shipped shipped-gpu: $(INSTALLED)
	$(BIN)/tkd train $(LOGS) --cache build/cache --out $(TEACHER)
	$(BIN)/tkd train $(LOGS) --cache build/cache --teacher $(TEACHER) --out core/tkd_core/shipped/$(KIND)-student.onnx
