"""Models with the other members of the layer's family, and models around a known one."""

import os

import pytest
import torch

from checkpoints import seeded, seeded_with_vision, text_for
from engine_hooks import ON_GPU
from kda_models import seeded_kda, seeded_kimi_k3
from serving import assert_close_to_transformers, assert_on_deltafold, generate, plugin_log, start
from test_engine import DRAFTS, SEEDED_BOUND, check_conversation

slow = pytest.mark.slow
# On a GPU a block of latent attention, which is as large as a page, has over 1,000 tokens.
LONG_BLOCKS = {"max_model_len": 5000, "kv_cache_memory_bytes": 256 << 20} if ON_GPU else {}
KDA = {"speculative_config": DRAFTS, **LONG_BLOCKS}


@pytest.mark.parametrize(
    "family",
    ["kimi_linear", *(pytest.param(name, marks=slow) for name in ("glm5_next", "bailing_hybrid"))],
)
def test_kda(tmp_path, family):
    log, folder = plugin_log(), seeded_kda(family, tmp_path)
    text_only = {"language_model_only": True} if family == "glm5_next" else {}
    check_conversation(folder, SEEDED_BOUND, **KDA, **text_only)
    (line,) = log
    assert "runs the KDA layers, with f32 states" in line.getMessage()


@slow
@pytest.mark.parametrize("state", ["f32", "int16"])
def test_the_layer_of_kimi_k3(tmp_path, state):
    os.environ["DELTAFOLD_STATE"] = state
    bound = max(SEEDED_BOUND, 0 if state == "f32" else 1e-3)
    check_conversation(seeded_kimi_k3(tmp_path), bound, **KDA)


@slow
def test_olmo_hybrid(tmp_path):
    check_conversation(seeded("olmo_hybrid", tmp_path), SEEDED_BOUND, speculative_config=DRAFTS)


@slow
def test_a_model_that_contains_a_known_one(tmp_path):
    log, folder = plugin_log(), seeded_with_vision(tmp_path, "minicpmv4_6")
    check_conversation(folder, SEEDED_BOUND, language_model_only=True)
    assert len(log) == 1


@torch.no_grad()
def _forget_convolutions(model):
    for name, parameter in model.named_parameters():
        if "conv1d" in name:
            parameter.zero_()


@slow
@pytest.mark.parametrize("family", ["bailing_hybrid", "olmo_hybrid"])
def test_the_compiled_families_follow_a_reload(tmp_path, family):
    folder = (seeded if family == "olmo_hybrid" else seeded_kda)(family, tmp_path)
    os.environ["VLLM_CPU_CI_ENV"] = "1"  # On a CPU, torch.compile then generates no code.
    llm, text = start(folder, enforce_eager=False), text_for(folder)
    llm.apply_model(_forget_convolutions)
    llm.collective_rpc("reload_weights")
    outputs = generate(llm, [text[:70], text[70:71]], 3)
    assert_close_to_transformers(folder, outputs, SEEDED_BOUND)
    assert_on_deltafold(llm)


@slow
def test_every_architecture_has_a_class():
    from vllm import ModelRegistry

    from deltafold.integrations.vllm import ARCHITECTURES, register

    register()
    for name in ARCHITECTURES:
        model = ModelRegistry.models[name].load_model_cls()
        assert (model.__name__, model.runs_on_deltafold) == (name, False)
