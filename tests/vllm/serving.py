"""Starts engines, and sends them requests that reach each path of the cache."""

import logging

import torch

from checkpoints import assert_answers_are_close
from engine_hooks import ON_GPU

NEW_TOKENS = 48 if ON_GPU else 10
# The mean error of a log-probability, over all requests. On a GPU it is that of bf16 activations.
BOUND = 0.025 if ON_GPU else 1e-4

CPU_SETTINGS = {
    "dtype": "float32",
    "enforce_eager": True,
    "compilation_config": {"custom_ops": ["none"]},
}
NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 3}
# Any model then accepts 0 to 3 drafts, and reports their true log-probabilities.
AT_RANDOM = {"rejection_sample_method": "synthetic", "synthetic_acceptance_rates": [0.8, 0.6, 0.4]}


def plugin_log():
    """A list that receives the plug-in's records."""
    records = []
    # vLLM would remove a handler when it sets up its logging.
    logging.getLogger("vllm.deltafold").addFilter(lambda record: records.append(record) or True)
    return records


def engine_settings(folder, **changes):
    settings = {
        "model": str(folder),
        "skip_tokenizer_init": True,
        "max_model_len": 2048,
        "max_num_seqs": 4,
        "max_num_batched_tokens": 1024,
        "kv_cache_memory_bytes": 64 << 20,
        "disable_log_stats": False,
    }
    if ON_GPU:
        # The default kernels for experts download their code.
        settings |= {"gpu_memory_utilization": 0.02, "moe_backend": "triton"}
    else:
        settings |= CPU_SETTINGS
    return settings | changes


@torch.inference_mode()
def _soil_pages(model):
    for module in model.modules():
        if hasattr(module, "A_log"):
            module.kv_cache[0][1:].view(torch.uint8).fill_(0x55)


def start(folder, **changes):
    """An engine whose pages hold junk, as they do once they have been used."""
    from vllm import LLM

    llm = LLM(**engine_settings(folder, **changes))
    llm.apply_model(_soil_pages)
    return llm


def generate(llm, prompts, new_tokens=NEW_TOKENS, **options):
    """Each request asks for another length, so that the next joins a batch that is decoding."""
    from vllm import SamplingParams

    common = {"temperature": 0, "ignore_eos": True, "logprobs": 5, "detokenize": False}
    sampling = [
        SamplingParams(max_tokens=new_tokens + i % 4 * 2, **common) for i in range(len(prompts))
    ]
    requests = [{"prompt_token_ids": prompt} for prompt in prompts]
    return llm.generate(requests, sampling, use_tqdm=False, **options)


def converse(llm, text, shortest=1):
    """Two rounds of requests. The second continues the first, so it can hit the prefix cache."""
    config = llm.llm_engine.vllm_config
    block = config.cache_config.block_size
    block = block if 3 * block < config.model_config.max_model_len else 600
    lengths = (block - 3, block - 6, 2 * block + 37, 70, shortest, shortest, 3)
    first = generate(llm, [text[150 * i :][:length] for i, length in enumerate(lengths)])
    said = [[*output.prompt_token_ids, *output.outputs[0].token_ids] for output in first]
    # These resume from pages written while decoding, and from a checkpoint within a prompt.
    again = [said[0] + text[:9], said[1][: block + 1], said[2][: 2 * block + 2] + text[:80]]
    return first, generate(llm, again, NEW_TOKENS // 2)


def likeliest(said):
    return [{token: entry.logprob for token, entry in step.items()} for step in said.logprobs]


def _answer(output):
    said = output.outputs[0]
    return output.prompt_token_ids, said.token_ids, likeliest(said)


def assert_close_to_transformers(folder, outputs, bound=BOUND):
    assert_answers_are_close(folder, map(_answer, outputs), bound)


def counter(llm, name):
    return sum(metric.value for metric in llm.get_metrics() if metric.name == f"vllm:{name}")


def _backends(model):
    layers = [module for module in model.modules() if hasattr(module, "A_log")]
    return {layer.get_attn_backend().get_name() for layer in layers}


def assert_on_deltafold(llm):
    assert set.union(*llm.apply_model(_backends)) == {"DELTAFOLD"}
