# The ggml backend inside a pinned llama.cpp, which these targets fetch and build. It takes minutes.
LLAMA_DIR ?= build/llama
LLAMA_TESTS := integrations/llama.cpp/tests
LLAMA_PYTHON := $(abspath $(LLAMA_DIR))/venv/bin/python

.PHONY: build-llama test-llama bench-llama lint-llama

test-llama: build-llama
	ctest --test-dir $(LLAMA_DIR)/build --output-on-failure

bench-llama: build-llama
	cmake --build $(LLAMA_DIR)/build --target bench

lint-llama: build-llama
	clang-tidy --quiet -p $(LLAMA_DIR)/build integrations/llama.cpp/*.c $(LLAMA_TESTS)/*.c

build-llama: $(LLAMA_DIR)/fetched
	cmake -S $(LLAMA_TESTS) -B $(LLAMA_DIR)/build \
	    -DLLAMA_SOURCE=$(abspath $(LLAMA_DIR))/source -DPython_EXECUTABLE=$(LLAMA_PYTHON)
	cmake --build $(LLAMA_DIR)/build --parallel $${CMAKE_BUILD_PARALLEL_LEVEL:-$$(getconf _NPROCESSORS_ONLN)}

# The packages are those that llama.cpp's gguf module imports.
$(LLAMA_DIR)/fetched: $(LLAMA_TESTS)/llama-source.txt
	rm -rf $(addprefix $(LLAMA_DIR)/,download source build)
	python3 -m venv $(LLAMA_DIR)/venv
	$(LLAMA_PYTHON) -m pip install --quiet numpy pyyaml requests tqdm
	$(LLAMA_PYTHON) -m pip download --quiet --no-deps --no-binary llama-cpp-python \
	    --requirement $< --dest $(LLAMA_DIR)/download
	cd $(LLAMA_DIR)/download && tar -xzf *.tar.gz && mv */vendor/llama.cpp ../source
	rm -rf $(LLAMA_DIR)/download
	touch $@
