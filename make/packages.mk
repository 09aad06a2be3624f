# A wheel, and an install from the last commit. Each compiles everything again, so `make test` leaves
# them out. CMAKE_ARGS=-DDF_CUDA_ARCHITECTURES=90a-real shortens that.
PACKAGES_PYTHON ?= .venv/bin/python

.PHONY: test-packages
test-packages:
	$(PACKAGES_PYTHON) -m pytest --capture=no tests/packaging/test_pip.py
