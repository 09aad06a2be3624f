# The Metal kernels on the emulator, and the checks of their source. `make test` runs these too.
.PHONY: test-metal
test-metal:
	cmake -B $(BUILD) $(CMAKE_ARGS)
	cmake --build $(BUILD) --parallel $(JOBS) --target metal_tests
	ctest --test-dir $(BUILD) --output-on-failure --no-tests=error -R '^metal\.'
