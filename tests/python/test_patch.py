"""Patched models against stock transformers, the outside oracle."""

import copy
import pickle

import pytest
import torch
from accelerate import cpu_offload
from transformers import DynamicCache

import deltafold as df
from seeded import relative_error
from seeded_models import build_model, patched_twin
from small_models import (
    FAMILIES,
    IMAGE_TOKEN,
    assert_same_generation,
    greedy,
    random_tokens,
    small_model,
    small_multimodal_model,
)

each_family = pytest.mark.parametrize("family", FAMILIES)


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def pair(family, device):
    stock = small_model(family, device)
    return stock, patched_twin(stock)


def assert_same_logits(model, stock, tokens, **options):
    assert relative_error(model(tokens, **options).logits, stock(tokens).logits) < 2e-5


@each_family
def test_the_layer_and_its_cache_match_transformers(device, family):
    models = pair(family, device)
    caches = [DynamicCache(config=model.config) for model in models]
    layers = [model.model.layers[0].linear_attn for model in models]
    for length in (2, 1, 70, 1, 5):
        hidden = torch.randn(2, length, 64, device=device)
        expected, actual = (layer(hidden, c) for layer, c in zip(layers, caches, strict=True))
        assert relative_error(actual, expected) < 2e-5
        stock, patched = (cache.layers[0] for cache in caches)
        assert relative_error(patched.recurrent_states[0], stock.recurrent_states[0]) < 2e-5
        assert torch.equal(patched.conv_states[0][..., 1:], stock.conv_states[0][..., 1:])


@each_family
def test_a_padded_batch_generates_the_stock_tokens(device, family):
    stock, patched = pair(family, device)
    tokens = random_tokens(2, 9, device)
    tokens[1, :8] = 0
    expected = greedy(stock, tokens, attention_mask=tokens != 0)
    assert_same_generation(greedy(patched, tokens, attention_mask=tokens != 0), expected)
    assert len(set(expected[0][0, 9:].tolist())) > 3


@each_family
def test_beam_search(device, family):
    stock, patched = pair(family, device)
    tokens, options = random_tokens(1, 5, device), {"num_beams": 3, "num_return_sequences": 3}
    assert_same_generation(*(greedy(model, tokens, 5, **options) for model in (patched, stock)))


@each_family
def test_without_a_cache(device, family):
    stock, patched = pair(family, device)
    assert_same_logits(patched, stock, random_tokens(2, 20, device), use_cache=False)


@pytest.mark.parametrize("family", ["qwen4_exp", "qwen3_5"])
def test_stock_and_patched_models_continue_each_others_caches(device, family):
    stock, patched = pair(family, device)
    tokens, cache = random_tokens(2, 17, device), DynamicCache(config=stock.config)
    turns = zip(
        [stock, patched, stock, stock, patched], tokens.split([5, 4, 1, 3, 4], 1), strict=True
    )
    logits = [model(part, past_key_values=cache).logits for model, part in turns]
    assert relative_error(torch.cat(logits, dim=1), stock(tokens).logits) < 2e-5


@pytest.mark.parametrize("family", ["qwen4_exp", "qwen3_5", "qwen3_5_moe"])
def test_a_multimodal_model(device, family):
    stock = small_multimodal_model(family, device)
    tokens = random_tokens(1, 10, device)
    tokens[0, 2:6] = IMAGE_TOKEN
    image = {
        "pixel_values": torch.randn(16, 24, device=device),
        "image_grid_thw": torch.tensor([[1, 4, 4]], device=device),
        "mm_token_type_ids": (tokens == IMAGE_TOKEN).int(),
    }
    expected, patched = greedy(stock, tokens, **image), patched_twin(stock)
    assert_same_generation(greedy(patched, tokens, **image), expected)
    assert_same_generation(greedy(patched, tokens, prompt_lookup_num_tokens=3, **image), expected)


def test_a_static_cache_is_reused(device):
    stock, patched = pair("qwen3_5", device)
    for seed in range(2):
        tokens = random_tokens(1, 6, device, seed)
        actual = greedy(patched, tokens, cache_implementation="static", disable_compile=True)
        assert_same_generation(actual, greedy(stock, tokens))


def test_a_compiled_model():
    stock, patched = pair("qwen3_5", "cpu")
    layers = [model.model.layers[0].linear_attn for model in (stock, patched)]
    hidden = torch.randn(1, 5, 64)
    compiled = torch.compile(layers[1], backend="eager")
    assert relative_error(compiled(hidden), layers[0](hidden)) < 2e-5


def test_packed_sequences_stay_apart(device):
    stock, patched = (model.model.layers[0].linear_attn for model in pair("qwen3_5", device))
    hidden, bounds = torch.randn(1, 9, 64, device=device), torch.tensor([0, 4, 9], device=device)
    expected = torch.cat([stock(part) for part in hidden.split([4, 5], dim=1)], dim=1)
    assert relative_error(patched(hidden, cu_seq_lens_q=bounds), expected) < 2e-5


@pytest.mark.parametrize(("dtype", "bound"), [(torch.bfloat16, 0.05), (torch.float16, 0.01)])
def test_moving_and_converting_after_the_patch(device, dtype, bound):
    stock, tokens = small_model("qwen3_5"), random_tokens(1, 70)
    patched = df.patch(copy.deepcopy(stock))
    assert_same_logits(patched, stock, tokens)
    logits = patched.to(device, dtype)(tokens.to(device)).logits
    assert logits.dtype == dtype
    assert relative_error(logits.cpu(), stock(tokens).logits) < bound


@pytest.mark.parametrize("assign", [False, True])
def test_loading_other_weights_after_the_patch(assign):
    patched, other = df.patch(small_model("qwen3_5")), small_model("qwen3_5", seed=1)
    patched(tokens := random_tokens(1, 6))
    patched.load_state_dict(other.state_dict(), assign=assign)
    assert_same_logits(patched, other, tokens)


def test_copies_of_a_patched_model_have_their_own_weights():
    stock, tokens = small_model("qwen4_exp"), random_tokens(1, 6)
    patched = df.patch(df.patch(copy.deepcopy(stock)))
    copies = [pickle.loads(pickle.dumps(patched))]
    patched(tokens)
    copies.append(copy.deepcopy(patched))
    for parameter in patched.parameters():
        parameter.zero_()
    for model in copies:
        assert_same_logits(model, stock, tokens)


def test_offloaded_weights(device):
    stock = small_model("qwen3_5", device)
    patched = df.patch(cpu_offload(small_model("qwen3_5"), torch.device(device)))
    tokens = random_tokens(1, 6, device)
    assert_same_logits(patched, stock, tokens)
    with torch.enable_grad(), pytest.raises(RuntimeError, match="needs gradients"):
        patched(tokens)


@each_family
def test_gradients_are_refused(family):
    with torch.enable_grad(), pytest.raises(RuntimeError, match="needs gradients"):
        df.patch(small_model(family))(random_tokens(1, 3))


def test_unknown_models_are_refused():
    llama = {"model_type": "llama", "hidden_size": 32, "num_hidden_layers": 1, "vocab_size": 8}
    for model in (build_model(llama), torch.nn.Linear(1, 1), "Qwen/Qwen3.5-0.8B"):
        with pytest.raises(ValueError, match="no Gated DeltaNet layer"):
            df.patch(model)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"linear_conv_kernel_dim": 3}, "4 taps"),
        ({"hidden_act": "gelu"}, "SiLU"),
        ({"linear_key_head_dim": 24}, "key_size"),
    ],
)
def test_an_unsupported_layer_is_refused_and_the_model_still_runs(changes, message):
    model = small_model("qwen3_5", **changes)
    with pytest.raises(ValueError, match=message):
        df.patch(model)
    with torch.enable_grad():
        assert model(random_tokens(1, 3)).logits.requires_grad
