# The Metal kernels on the emulator, and the checks of their source. `make test` runs these too.
# This build leaves out CUDA, which takes minutes to compile.
.PHONY: test-metal
test-metal:
	cmake -B $(BUILD)/metal -DDF_CUDA=OFF
	cmake --build $(BUILD)/metal --parallel $(JOBS) --target metal_tests
	$(CTEST) --test-dir $(BUILD)/metal -R '^metal\.'
