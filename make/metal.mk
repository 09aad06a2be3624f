# The Metal kernels on the emulator, and the checks of their source. `make test` runs these too.
.PHONY: test-metal
test-metal:
	cmake -B build
	cmake --build build --target metal_tests
	ctest --test-dir build --output-on-failure --no-tests=error -R '^metal\.'
