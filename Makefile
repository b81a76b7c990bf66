# Every target sets up what it needs, in .venv.
PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
NODE_CLIENT := tests/system/api/node/
# A file's tests share servers, so they stay in one process.
PARALLEL ?= -n 2 --dist loadfile
protoc = PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/python -m grpc_tools.protoc -I proto \
	proto/splitserve/v1/*.proto --python_out=$(1) --grpc_python_out=$(1) --mypy_out=quiet:$(1)

.PHONY: install demo test test-ci test-long test-gpu lint stubs constraints

install: $(INSTALLED)

demo: $(INSTALLED)
	$(BIN)/python -c "import PIL.Image, skimage.data as d; PIL.Image.fromarray(d.chelsea()).save('.venv/cat.png')"
	$(BIN)/splitserve ask "What animal is this?" .venv/cat.png --detail low </dev/null

# Only test-gpu may use a GPU.
test test-ci test-long: export CUDA_VISIBLE_DEVICES =

test: $(INSTALLED) $(NODE_CLIENT)node_modules
	$(BIN)/pytest $(PARALLEL)

test-ci: $(INSTALLED)
	$(BIN)/pytest $(PARALLEL) -m "ci and not long and not gpu"

test-long: $(INSTALLED)
	$(BIN)/pytest -m "long and not gpu"

test-gpu: $(INSTALLED)
	HF_HUB_OFFLINE=1 $(BIN)/pytest -m gpu -rP --timeout 1800

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	rm -rf build/stubs && mkdir -p build/stubs && $(call protoc,build/stubs)
	diff -r -x __init__.py -x __pycache__ build/stubs/splitserve/v1 splitserve/v1

stubs:
	$(call protoc,.)

# Pins whatever is installed now.
constraints:
	$(BIN)/pip freeze --exclude-editable | sed 's/+cpu$$//' > constraints.txt

$(INSTALLED): pyproject.toml constraints.txt setup.py $(shell find shared -name '*.[ch]')
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install -c constraints.txt -e '.[dev]'
	touch $@

# Without Node.js, the tests of the Node client are skipped.
$(NODE_CLIENT)node_modules: $(NODE_CLIENT)package-lock.json
	if command -v npm; then npm ci --prefix $(NODE_CLIENT) --ignore-scripts --no-audit --no-fund; fi
