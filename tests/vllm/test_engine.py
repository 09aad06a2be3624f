"""Whole engines on deltafold, against transformers in f32."""

import os
import socket

import pytest
import torch

from checkpoints import (
    LORA_RANK,
    lora_adapter,
    seeded,
    seeded_with_vision,
    text_for,
    trained,
    twice_as_deep,
    with_drafter,
    with_other_gdn_weights,
)
from kda_models import seeded_kda
from serving import (
    AT_RANDOM,
    BOUND,
    NGRAM,
    ON_GPU,
    assert_close_to_transformers,
    assert_on_deltafold,
    converse,
    counter,
    generate,
    plugin_log,
    start,
)

gpu, slow = pytest.mark.gpu, pytest.mark.slow
DRAFTS = NGRAM | AT_RANDOM
SEEDED_BOUND = 0.04 if ON_GPU else BOUND


def check_conversation(folder, bound=BOUND, hits=True, text=None, shortest=1, **settings):
    llm = start(folder, **settings)
    first, second = converse(llm, text or text_for(folder), shortest)
    assert_close_to_transformers(folder, first + second, bound)
    print("Cached tokens:", [output.num_cached_tokens for output in second])
    if hits:
        assert all(output.num_cached_tokens > 0 for output in second)
    if "speculative_config" in settings:
        accepted = counter(llm, "spec_decode_num_accepted_tokens")
        assert 0 < accepted < counter(llm, "spec_decode_num_draft_tokens")
    assert_on_deltafold(llm)
    return llm


@pytest.mark.parametrize(
    ("state", "drafts"),
    [
        ("f32", DRAFTS),
        pytest.param("f32", None, marks=slow),
        pytest.param("f32", NGRAM, marks=gpu),
        pytest.param("int16", DRAFTS, marks=slow),
        ("int8", None),
        pytest.param("int8", DRAFTS, marks=slow),
    ],
    ids=["f32-drafts", "f32", "f32-ngram", "int16-drafts", "int8", "int8-drafts"],
)
def test_prefix_hits(tmp_path, state, drafts):
    os.environ["DELTAFOLD_STATE"] = state
    log = plugin_log()
    bound = max(BOUND, {"f32": 0, "int16": 1e-3, "int8": 0.035}[state])
    check_conversation(trained(tmp_path), bound, **{"speculative_config": drafts} if drafts else {})
    (line,) = log
    assert f"runs the GDN layers, with {state} states" in line.getMessage()


@slow
@pytest.mark.parametrize("drafts", [{}, {"speculative_config": DRAFTS}], ids=["plain", "drafts"])
@pytest.mark.parametrize("steps_in_flight", [1, 3])
def test_other_depths_of_scheduling(tmp_path, steps_in_flight, drafts):
    depth = {"async_scheduling_depth": max(steps_in_flight, 2)}
    llm = check_conversation(
        trained(tmp_path), async_scheduling=steps_in_flight > 1, **depth, **drafts
    )
    assert llm.llm_engine.engine_core.engine_core.batch_queue_size == steps_in_flight


@slow
def test_hits_within_a_block(tmp_path):
    check_conversation(trained(tmp_path), prefix_match_unit=16, speculative_config=DRAFTS)


@slow
@pytest.mark.parametrize("drafts", [{}, {"speculative_config": DRAFTS}], ids=["plain", "drafts"])
def test_chunked_prefill_without_prefix_caching(tmp_path, drafts):
    settings = {"enable_prefix_caching": False, "max_num_batched_tokens": 100, **drafts}
    llm = check_conversation(trained(tmp_path), hits=False, **settings)
    config = llm.llm_engine.vllm_config
    layer = config.compilation_config.static_forward_context["model.layers.0.linear_attn"]
    cache = layer.get_kv_cache_config(config)
    assert cache.max_memory_usage_bytes(config) == cache.spec.page_size_bytes


@slow
def test_preemption(tmp_path):
    folder = trained(tmp_path)
    llm = start(folder, speculative_config=DRAFTS, num_gpu_blocks_override=18, max_model_len=1024)
    block, text = llm.llm_engine.vllm_config.cache_config.block_size, text_for(folder)
    # All of them fit until they cross into a second block.
    outputs = generate(llm, [text[300 * i :][: block - 4] for i in range(4)])
    assert_close_to_transformers(folder, outputs)
    assert counter(llm, "num_preemptions") > 0
    assert_on_deltafold(llm)


@slow
def test_mtp(tmp_path):
    source = trained(tmp_path)
    folder = with_drafter(source, tmp_path / "mtp")
    drafts = {"method": "mtp", "num_speculative_tokens": 3, **AT_RANDOM}
    check_conversation(folder, hits=False, text=text_for(source), speculative_config=drafts)


@gpu
@pytest.mark.parametrize("family", ["qwen3_5_moe", "qwen3_next", "qwen4_exp"])
def test_other_families(tmp_path, family):
    """vLLM compiles Qwen3-Next with torch.compile."""
    log, folder = plugin_log(), seeded(family, tmp_path)
    # After a prompt of one token, qwen4_exp's n-gram layer keeps vLLM's placeholder drafts.
    shortest = 2 if family == "qwen4_exp" else 1
    llm = check_conversation(folder, SEEDED_BOUND, shortest=shortest, speculative_config=DRAFTS)
    takes_residual = family == "qwen4_exp" and torch.cuda.get_device_capability() == (9, 0)
    assert ("gated residual" in log[0].getMessage()) == takes_residual
    assert "deltafold" in llm.llm_engine.vllm_config.compile_factors()["additional"]


@pytest.mark.skipif(ON_GPU, reason="test_other_families has it with experts")
def test_qwen3_next_without_experts(tmp_path):
    """Its projections interleave the heads. vLLM's experts need a compiled extension."""
    from vllm.model_executor.models.qwen3_next import Qwen3NextForCausalLM

    Qwen3NextForCausalLM.set_moe_parameters = lambda self: None
    folder = seeded("qwen3_next", tmp_path, mlp_only_layers=[0, 1, 2, 3], intermediate_size=64)
    os.environ["VLLM_CPU_CI_ENV"] = "1"  # torch.compile then traces, but generates no code.
    llm, text = start(folder, enforce_eager=False), text_for(folder)
    assert_close_to_transformers(folder, generate(llm, [text[:70], text[70:71]], 3))
    assert_on_deltafold(llm)


@slow
def test_the_multimodal_class(tmp_path):
    check_conversation(seeded_with_vision(tmp_path), SEEDED_BOUND, language_model_only=True)


@slow
def test_reloaded_weights(tmp_path):
    folder = trained(tmp_path)
    llm, text = start(folder), text_for(folder)
    prompts = [text[:100], text[200:203]]
    assert_close_to_transformers(folder, generate(llm, prompts))
    other = with_other_gdn_weights(folder, tmp_path / "other")
    llm.collective_rpc("reload_weights", kwargs={"weights_path": str(other)})
    llm.reset_prefix_cache()
    assert_close_to_transformers(other, generate(llm, prompts))
    assert_on_deltafold(llm)


@gpu
def test_sleep(tmp_path):
    llm = check_conversation(folder := trained(tmp_path), enable_sleep_mode=True)
    llm.sleep()
    llm.wake_up()
    first, second = converse(llm, text_for(folder))
    assert_close_to_transformers(folder, first + second)


@slow
def test_lora(tmp_path):
    from vllm.lora.request import LoRARequest

    folder = trained(tmp_path)
    path, merged = lora_adapter(folder, tmp_path)
    llm, text = start(folder, enable_lora=True, max_lora_rank=LORA_RANK), text_for(folder)
    prompts = [text[:100], text[200:203], text[300:800]]
    outputs = generate(llm, prompts, lora_request=LoRARequest("adapter", 1, str(path)))
    assert_close_to_transformers(merged, outputs)
    assert_close_to_transformers(folder, generate(llm, prompts))
    assert_on_deltafold(llm)


@gpu
def test_batch_invariance(tmp_path):
    os.environ.update(VLLM_BATCH_INVARIANT="1", DELTAFOLD_STATE="int8")
    folder = trained(tmp_path)
    llm, text = start(folder, max_num_batched_tokens=200), text_for(folder)
    (alone,) = generate(llm, [text[:700]])
    llm.reset_prefix_cache()
    crowd = generate(llm, [text[900:937], text[1000:1001], text[1100:1400], text[5:9], text[:700]])
    assert crowd[4].outputs[0].logprobs == alone.outputs[0].logprobs
    assert_close_to_transformers(folder, crowd)
    assert_on_deltafold(llm)


@gpu
def test_only_our_kernels_run(tmp_path):
    from engine_measures import gdn_only, timed_kernels

    llm = start(folder := trained(tmp_path), speculative_config=DRAFTS)
    with timed_kernels() as kernel_times:
        converse(llm, text_for(folder))
    ours, stock = gdn_only(kernel_times())
    print(*ours, sep="\n")
    assert ours
    assert not stock


def _run_rank(rank, port, folder, bound):
    from vllm.config.compilation import PassConfig
    from vllm.platforms import current_platform

    address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "GLOO_SOCKET_IFNAME": "lo"}
    os.environ.update(RANK=str(rank), WORLD_SIZE="2", LOCAL_RANK="0", **address)
    # The ranks share one device, which NCCL and the fused all-reduces refuse.
    os.environ.update(VLLM_DISABLE_PYNCCL="1", VLLM_ALLREDUCE_USE_SYMM_MEM="0")
    os.environ.update(VLLM_ALLREDUCE_USE_FLASHINFER="0")
    PassConfig.default_fi_allreduce_fusion_max_size_mb = staticmethod(dict)
    type(current_platform).dist_backend = "gloo"
    check_conversation(
        folder,
        bound,
        tensor_parallel_size=2,
        distributed_executor_backend="external_launcher",
        disable_custom_all_reduce=True,
        enforce_eager=True,
        speculative_config=DRAFTS,
    )


@slow
@pytest.mark.parametrize("is_kda", [False, True], ids=["gdn", "kda"])
def test_tensor_parallelism(tmp_path, is_kda):
    folder = seeded_kda("kimi_linear", tmp_path) if is_kda else trained(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as free:
        arguments = (free.getsockname()[1], folder, SEEDED_BOUND if is_kda else BOUND)
    torch.multiprocessing.start_processes(_run_rank, arguments, nprocs=2, start_method="fork")


@slow
@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="vLLM gives each stage a GPU")
def test_pipeline_parallelism(tmp_path):
    source = trained(tmp_path)
    folder = twice_as_deep(source, tmp_path / "two")
    os.environ["VLLM_ALLOW_INSECURE_SERIALIZATION"] = "1"  # For apply_model, in these workers.
    check_conversation(folder, text=text_for(source), pipeline_parallel_size=2)
