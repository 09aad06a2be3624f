"""Lets vLLM's GPU model runner work on a CPU, with Triton's interpreter and attention in PyTorch.

The scheduler, the cache manager, the runner, its page copies and the models are vLLM's own.
"""

import atexit
import functools
import gc
import importlib
import multiprocessing
from dataclasses import replace

import torch
from torch.nn.functional import scaled_dot_product_attention
from triton.language import int1
from triton.runtime import interpreter
from vllm.config import get_current_vllm_config
from vllm.model_executor.models import registry
from vllm.platforms.cpu import CpuPlatform
from vllm.v1.attention.backend import AttentionBackend, AttentionImpl, AttentionMetadataBuilder
from vllm.v1.executor import multiproc_executor
from vllm.v1.kv_cache_layout import KVCacheLayout
from vllm.v1.worker import mamba_utils, utils

from deltafold.integrations.vllm import settings


class Builder(AttentionMetadataBuilder):
    def __init__(self, *arguments):  # It is abstract in the base class.
        super().__init__(*arguments)

    def build(self, common_prefix_len, common, fast_build=False):
        return common


class Attention(AttentionImpl):
    def __init__(self, num_heads, head_size, scale, *others, **options):
        self.scale = scale

    def forward(self, layer, query, key, value, kv_cache, step, output, **options):
        if step is None:
            return output.zero_()
        blocks = kv_cache.transpose(1, 2)  # [blocks, tokens, heads, key | value]
        size, offsets = blocks.shape[1], step.query_start_loc.tolist()
        for index, length in enumerate(step.seq_lens.tolist()):
            rows, positions = slice(*offsets[index : index + 2]), torch.arange(length)
            new = positions[length - len(query[rows]) :]
            table = step.block_table_tensor[index]
            blocks[table[new // size], new % size] = torch.cat([key[rows], value[rows]], 2)
            keys, values = blocks[table[positions // size], positions % size].chunk(2, 2)
            inputs = (part.transpose(0, 1) for part in (query[rows], keys, values))
            mask = positions <= new[:, None]
            result = scaled_dot_product_attention(*inputs, mask, scale=self.scale, enable_gqa=True)
            output[rows] = result.transpose(0, 1)
        return output


class Backend(AttentionBackend):
    get_name = staticmethod(lambda: "CUSTOM")
    get_impl_cls = staticmethod(lambda: Attention)
    get_builder_cls = staticmethod(lambda: Builder)
    supports_batch_invariance = staticmethod(lambda: True)
    supported_kv_cache_layouts = staticmethod(lambda: (KVCacheLayout.LBHNC,))


class PassesForGpu(torch.Tensor):
    is_xpu = True


class NotACpuForOlmo(CpuPlatform):
    def is_cpu(self):
        config = get_current_vllm_config().model_config.hf_text_config
        return config.model_type != "olmo_hybrid"


def _keep_async_scheduling():
    """It is the default on a GPU, and the CPU platform turns it off."""
    update = CpuPlatform.check_and_update_config

    def update_the_rest(config):
        wanted = config.scheduler_config.async_scheduling
        update(config)
        config.scheduler_config.async_scheduling = wanted

    CpuPlatform.check_and_update_config = staticmethod(update_the_rest)


def install():
    _keep_async_scheduling()
    CpuPlatform.get_attn_backend_cls = staticmethod(lambda *_, **__: f"{__name__}.Backend")
    torch.ops._C.init_cpu_memory_env = lambda nodes: None  # Binds memory to a NUMA node.
    torch.ops._C.cpu_topk_topp_exact = lambda *_: None  # Only the memory profile samples.
    settings.PLATFORMS += ("cpu",)

    # The interpreter broadcasts a scalar comparison as integers, and then refuses it as a mask.
    splat, handle = interpreter.InterpreterBuilder.create_splat, interpreter.TensorHandle
    interpreter.InterpreterBuilder.create_splat = lambda self, shape, value: splat(
        self, shape, handle(value.data, int1) if value.data.dtype == bool else value
    )

    context = mamba_utils.MambaSpecDecodeGPUContext
    find_pages = context.compute_aligned_state_indices  # It asserts that it is on a GPU.
    context.compute_aligned_state_indices = lambda self, lengths, count: find_pages(
        self, lengths.as_subclass(PassesForGpu), count
    )

    # The layer's constructor refuses a doubled beta on a CPU, for the sake of its own kernels.
    gdn = importlib.import_module("vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn")
    gdn.current_platform = NotACpuForOlmo()

    # Workers must inherit these changes.
    multiproc_executor.get_mp_context = lambda: multiprocessing.get_context("fork")
    _save_time()


def _save_time():
    registry._run_in_subprocess = lambda function: function()  # It would import vLLM again.
    mamba_utils._TEMPORAL_TILES = 1  # The programs that share the copy of a page.
    utils.KVBlockZeroer.zero_block_ids = lambda *_: None  # `Attention` reads only what it wrote.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)
    # No kernel is compiled here, so the language need not be patched and restored at every call.
    interpreter._patch_lang = functools.cache(interpreter._patch_lang)
    interpreter._LangPatchScope.restore = lambda _: None
    for module in ("entrypoints.llm", "models.qwen3_5", "v1.worker.cpu_worker"):
        importlib.import_module(f"vllm.{module}")  # Once, for all the tests' processes.
    gc.freeze()
    atexit.register(gc.unfreeze)
