# libFuzzer on the C API's arguments, and concurrent callers under ThreadSanitizer.
# On Debian they need clang and libclang-rt-dev.
FUZZ_ARGS ?= -seed=1 -runs=10000

# OpenMP's own synchronisation is hidden from the sanitizer, so these use the library's threads.
CLANG_CONFIGURE = cmake -DCMAKE_C_COMPILER=clang \
    -DCMAKE_C_FLAGS_RELEASE=-O1 -DCMAKE_DISABLE_FIND_PACKAGE_OpenMP=ON -DDF_CUDA=OFF

.PHONY: test-fuzz test-threads
test-fuzz:
	$(CLANG_CONFIGURE) -B $(BUILD)/fuzz -DDF_SANITIZE=address,undefined -DDF_FUZZ=ON
	cmake --build $(BUILD)/fuzz --parallel $(JOBS) --target fuzz
	$(BUILD)/fuzz/fuzz -max_len=96 -len_control=0 -timeout=20 -verbosity=0 -print_funcs=0 \
	    -artifact_prefix=$(BUILD)/fuzz/ $(FUZZ_ARGS)

test-threads:
	$(CLANG_CONFIGURE) -B $(BUILD)/threads -DDF_SANITIZE=thread
	cmake --build $(BUILD)/threads --parallel $(JOBS) --target deltafold_command
	$(BUILD)/threads/deltafold check --quick --backend cpu --threads 3 --only contexts,cache
