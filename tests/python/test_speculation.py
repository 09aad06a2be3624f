"""Assisted generation and rollback in patched models."""

import pytest
import torch
from transformers import DynamicCache

import deltafold as df
from helpers import assert_same_bits
from seeded import relative_error
from seeded_models import patched_twin
from small_models import FAMILIES, assert_same_generation, greedy, random_tokens, small_model

each_family = pytest.mark.parametrize("family", FAMILIES)
NEW_TOKENS = 16


class Rounds:
    """A streamer that notes how many tokens each round gave."""

    def __init__(self):
        self.counts = []

    def put(self, tokens):
        self.counts.append(tokens.numel())

    def end(self):
        del self.counts[0]  # the prompt


def recording_cache(model):
    cache = DynamicCache(config=model.config)
    cache.activate_past_recording()
    return cache


@each_family
def test_prompt_lookup_gives_the_stock_greedy_tokens(device, family):
    stock = small_model(family, device)
    tokens = torch.cat([torch.arange(2, 96), torch.arange(2, 8)])[None].to(device)  # always a match
    with pytest.raises(ValueError, match="stateful"):
        greedy(stock, tokens, prompt_lookup_num_tokens=4)
    actual = greedy(patched_twin(stock), tokens, NEW_TOKENS, prompt_lookup_num_tokens=4)
    assert_same_generation(actual, greedy(stock, tokens, NEW_TOKENS))


@pytest.mark.parametrize(
    ("family", "prompt_length", "draft"),
    [*((family, 12, 3) for family in FAMILIES), ("qwen4_exp", 1, 3), ("qwen3_5", 70, 20)],
)
def test_an_assistant_gives_the_stock_greedy_tokens(device, family, prompt_length, draft):
    stock, assistant = small_model(family, device), df.patch(small_model(family, device))
    noise = torch.randn(assistant.lm_head.weight.shape, generator=torch.Generator().manual_seed(0))
    assistant.lm_head.weight.data += 0.03 * noise.to(device)  # right only some of the time
    assistant.generation_config.update(
        num_assistant_tokens=draft, assistant_confidence_threshold=0.0
    )
    tokens, rounds = random_tokens(1, prompt_length, device), Rounds()
    actual = greedy(patched_twin(stock), tokens, 24, assistant_model=assistant, streamer=rounds)
    assert_same_generation(actual, greedy(stock, tokens, 24))
    assert max(rounds.counts) > 2
    assert min(rounds.counts[:-1]) <= draft


@pytest.mark.parametrize("family", ["qwen4_exp", "qwen3_5"])
def test_generation_continues_from_a_speculative_cache(device, family):
    stock = small_model(family, device)
    patched, tokens = patched_twin(stock, max_rollback=4), random_tokens(1, 6, device).repeat(1, 2)
    cache = DynamicCache(config=stock.config)
    first, _ = greedy(patched, tokens, past_key_values=cache, prompt_lookup_num_tokens=4)
    longer = torch.cat([first, tokens], dim=1)
    assert_same_generation(greedy(patched, longer, past_key_values=cache), greedy(stock, longer))


@torch.no_grad()
@pytest.mark.parametrize("family", ["qwen4_exp", "qwen3_next"])
def test_crop_and_reorder_leave_no_trace(device, family):
    stock = small_model(family, device)
    patched, cache = patched_twin(stock), recording_cache(stock)
    kept, rejected = random_tokens(2, 30, device), random_tokens(2, 5, device, seed=1)
    order = torch.tensor([1, 0], device=device)
    patched(torch.cat([kept[:, :20], rejected[:, :2]], dim=1), past_key_values=cache)
    patched(rejected[:, 2:], past_key_values=cache)
    cache.reorder_cache(order)
    cache.crop(-5)
    patched(rejected[order], past_key_values=cache)
    cache.crop(-5)
    logits = patched(kept[order, 20:], past_key_values=cache).logits
    assert relative_error(logits, stock(kept[order]).logits[:, 20:]) < 2e-5


@torch.no_grad()
def test_rollback_restores_the_bits_of_the_state(device):
    model = df.patch(small_model("qwen3_5", device))
    layer, hidden = model.model.layers[0].linear_attn, torch.randn(1, 8, 64, device=device)
    cache = recording_cache(model)
    layer(hidden, cache)
    cache.layers[0].crop(0)
    before = [cache.layers[0].recurrent_states[0].clone(), cache.layers[0].conv_states[0].clone()]
    layer(hidden, cache)
    cache.layers[0].crop(-8)
    assert_same_bits([cache.layers[0].recurrent_states[0], cache.layers[0].conv_states[0]], before)
    assert before[0].any()


@torch.no_grad()
def test_a_rollback_past_the_limit_is_refused_and_changes_nothing():
    stock, tokens = small_model("qwen3_5"), random_tokens(1, 12)
    patched, cache = patched_twin(stock, max_rollback=4), recording_cache(stock)
    patched(tokens[:, :10], past_key_values=cache)
    with pytest.raises(ValueError, match="max_rollback"):
        cache.crop(-5)
    logits = patched(tokens[:, 10:], past_key_values=cache).logits
    assert relative_error(logits, stock(tokens).logits[:, 10:]) < 2e-5
