# Every target sets up what it needs, in a virtual environment inside the checkout.
PYTHON ?= python3
# The lowest versions are tested on the oldest supported Python, where it is installed.
OLDEST_PYTHON ?= $(shell python3.10 -c '' 2>/dev/null && echo python3.10 || echo $(PYTHON))
BIN := .venv/bin
# Other people's captures and cases, which the project does not hold.
SHARED := $(or $(FUSIONSCOPE_DATA),../shared)

.PHONY: demo demo-live docs test test-lowest test-released wheel lint lint-vendor hooks benchmark mutate

demo: .venv/.product
	$(BIN)/pytest fixtures/test_demo_claims.py --fusion-profile=fixtures/demo --fusion-out=build/demo -v

# Under glibc's allocator, page faults take much of a large tensor's time. tcmalloc is used if it is installed.
demo-live: .venv/.tests
	LD_PRELOAD=$(firstword $(wildcard /usr/lib/*/libtcmalloc_minimal.so.4)) $(BIN)/python examples/live.py build/live

CHROMIUM := chromium --headless --disable-gpu --disable-quic --no-first-run --disable-background-networking \
	--disable-component-update --disable-sync --hide-scrollbars $(if $(filter 0,$(shell id -u)),--no-sandbox)

# The picture shows the demo's page with its first item opened.
docs: .venv/.product
	$(BIN)/python docs/tables.py
	$(BIN)/fusionscope analyze fixtures/demo/made-up-baseline --out build/picture > /dev/null
	awk '!done && sub(/<details class="item"/, "& open") {done = 1} 1' build/picture/fusion_scope.html > build/picture/open.html
	$(CHROMIUM) --user-data-dir=build/picture/browser --window-size=1280,1150 --screenshot=docs/demo.png build/picture/open.html

test: .venv/.tests wheel
	$(BIN)/pytest -n auto --maxprocesses=4 -rs

# The stand-ins are checked against two files of the vendor's wheel. It is never installed, since it breaks
# `import torch` where there is no CANN. The two are plain text, so one platform's wheel serves every machine.
NPU_VERSION := 2.13.0
NPU_WHEEL := build/torch_npu-$(NPU_VERSION)
NPU_FILES := torch_npu/op_plugin/meta/_meta_registrations.py torch_npu/csrc/aten/npu_native_functions_by_codegen.yaml

wheel: $(NPU_WHEEL)/.unpacked

$(NPU_WHEEL)/.unpacked: | .venv/.product
	@mkdir -p $(NPU_WHEEL)
	@if $(BIN)/pip download -q --no-deps --only-binary=:all: --python-version 3.11 --platform manylinux_2_28_x86_64 \
			--dest $(NPU_WHEEL) torch_npu==$(NPU_VERSION); then \
		$(BIN)/python -c 'import sys, zipfile; zipfile.ZipFile(sys.argv[1]).extractall(sys.argv[2], sys.argv[3:])' \
			$(NPU_WHEEL)/*.whl $(NPU_WHEEL) $(NPU_FILES) && rm $(NPU_WHEEL)/*.whl && touch $@; \
	else echo "wheel: torch_npu $(NPU_VERSION) could not be downloaded, so the stand-ins are NOT checked against it" >&2; fi

test-lowest: .venv-lowest/.tests
	.venv-lowest/bin/pytest -n auto --maxprocesses=4 -m "not install"

lint: .venv/.lint lint-vendor
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Only backends/ may name the vendor. The gate and the contracts check files that users write for that vendor.
lint-vendor:
	@if grep -rniIE 'aclnn|torch_npu' pytest_fusionscope --exclude-dir=backends --exclude-dir=gate --exclude-dir=contracts; \
	then echo "lint: a neutral package names the vendor; move that to pytest_fusionscope/backends/" >&2; exit 1; fi

# A user's project with stored files, written against the first release. It needs real captures.
test-released: .venv/.product
	@if [ ! -d $(SHARED) ]; then echo "test-released: skipped, as there is no $(SHARED); FUSIONSCOPE_DATA names that folder"; \
	elif [ ! -f $(SHARED)/released/run.sh ]; then echo "test-released: $(SHARED)/released/run.sh is missing" >&2; exit 1; \
	else CAPTURES=$(SHARED)/captures bash $(SHARED)/released/run.sh $(BIN); fi

hooks: .venv/.lint
	$(BIN)/pre-commit install

benchmark: .venv/.product
	$(BIN)/python -m compileall -q pytest_fusionscope
	$(BIN)/python benchmarks/gate.py
	$(BIN)/python benchmarks/scale.py $(ARGS)

mutate: .venv/.tests
	$(BIN)/pip install -q mutmut==3.10.0
	rm -rf mutants
	$(BIN)/mutmut run
	$(BIN)/mutmut results

.venv/.product: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -e .
	touch $@

# torch is the independent check on the numeric references. The recorder is tested on small models of the
# other two, built from a configuration: no weights are downloaded.
.venv/.tests: .venv/.product
	$(BIN)/pip install -q -e ".[test]" torch==2.13.0 transformers==5.27.1 diffusers==0.43.0
	touch $@

.venv/.lint: .venv/.product
	$(BIN)/pip install -q -e ".[test,lint]"
	touch $@

.venv-lowest/.tests: pyproject.toml .ci/lowest.txt
	$(OLDEST_PYTHON) -m venv .venv-lowest
	.venv-lowest/bin/pip install -q -e ".[test]" -c .ci/lowest.txt
	touch $@
