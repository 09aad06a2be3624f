# The plug-ins inside their engines, after `make test`. An engine pins another PyTorch, so each goes
# in a folder of its own, with only what it imports on a CPU. ENGINE_TESTS= adds the slow tests.
ENGINES := vllm sglang
ENGINE_TESTS ?= -m 'not slow'

.PHONY: $(ENGINES:%=test-%)
$(ENGINES:%=test-%): test-%: $(BUILD)/%/installed
	PYTHONPATH=$(abspath $(BUILD))/python:$(abspath $(<D)) OMP_NUM_THREADS=1 \
	    $(VENV_PYTHON) -m pytest tests/$* $(ENGINE_TESTS)

$(ENGINES:%=$(BUILD)/%/installed): $(BUILD)/%/installed: tests/%/requirements.txt | $(VENV)/installed
	rm -rf $(@D)
	$(VENV_PYTHON) -m pip install --quiet --no-deps --no-compile --target $(@D) --requirement $<
	touch $@
