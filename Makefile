PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
SHIPPED_TEACHER := host/tkd_host/shipped/cpu-teacher.safetensors

.PHONY: install demo test check bench shipped
.DELETE_ON_ERROR:

install: $(INSTALLED)

$(INSTALLED): setup.cfg constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt -e '.[cpu,host,ansor,dev,bench]'
	touch $@

build/%.onnx: bench/networks.py | $(INSTALLED)
	$(BIN)/python bench/networks.py $* $@

demo: build/resnet18.onnx $(INSTALLED)
	$(BIN)/tkd tune $< --out build/demo --minutes 4.5

test: $(INSTALLED)
	$(BIN)/pytest

check: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: build/resnet18.onnx $(INSTALLED)
	$(BIN)/python bench/search.py $< --out build/bench

shipped: $(INSTALLED)
	$(BIN)/tkd train data/cpu-records.json.gz --out $(SHIPPED_TEACHER)
	$(BIN)/tkd train data/cpu-records.json.gz --teacher $(SHIPPED_TEACHER) --out core/tkd_core/shipped/cpu-student.onnx
