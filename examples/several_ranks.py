"""Tensor parallelism, then a hand-over from prefill ranks to decode ranks.

    torchrun --nproc-per-node 4 --master-addr 127.0.0.1 examples/several_ranks.py

Each rank also runs the whole model by itself, and stops with an error unless the bits agree.
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch import Tensor

import deltafold as df
from deltafold.distributed import Shard, receive_slot, send_slot

SHAPE = df.GdnShape(key_heads=16, value_heads=48, key_size=128, value_size=128)
LAYERS, PROMPT_TOKENS, NEW_TOKENS = 2, 37, 4


def random_weights() -> df.GdnWeights:
    conv, norm = torch.randn(SHAPE.channels, 4), torch.randn(SHAPE.value_size)
    a_log, dt_bias = torch.randn(2, SHAPE.value_heads) - 2
    return df.GdnWeights(conv, a_log, dt_bias, norm, SHAPE.key_heads, "sigmoid")


def random_tokens(count: int) -> list[Tensor]:
    """qkv, z, a and b, in place of a model's projections."""
    widths = (SHAPE.channels, SHAPE.value_width, SHAPE.value_heads, SHAPE.value_heads)
    return [torch.randn(count, width, dtype=torch.bfloat16) for width in widths]


def part_of(tokens: list[Tensor], shard: Shard) -> list[Tensor]:
    """An engine cuts its projections' weights this way instead, once."""
    return [shard.channels(tokens[0]), *(shard.values(tensor) for tensor in tokens[1:])]


def run(cache: df.StateCache, tokens: list[Tensor], slot: int = 0) -> Tensor:
    """Every layer's y, [LAYERS, T, width]."""
    qkv, z, a, b = tokens
    return torch.stack(
        [cache.prefill(layer, qkv, z, a, b, slots=[slot], exact=True) for layer in range(LAYERS)]
    )


def report(step: str, agrees: bool) -> None:
    verdict = torch.tensor(int(agrees))
    dist.all_reduce(verdict, dist.ReduceOp.MIN)
    if not verdict:
        raise SystemExit(f"{step}: the bits differ from those of one rank")
    if dist.get_rank() == 0:
        print(f"{step}: the bits of one rank")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="cuda: one a rank")
    if parser.parse_args().device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        torch.set_default_device(torch.device("cuda", torch.cuda.current_device()))
        dist.init_process_group("nccl")
    else:
        dist.init_process_group("gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()

    torch.manual_seed(0)
    weights = [random_weights() for _ in range(LAYERS)]
    prompt, reply = random_tokens(PROMPT_TOKENS), random_tokens(NEW_TOKENS)
    whole = df.StateCache(weights, slots=1)
    expected_prompt, expected_reply = run(whole, prompt), run(whole, reply)

    shard = Shard(SHAPE, rank, ranks)
    cache = df.StateCache([shard.weights(layer) for layer in weights], slots=1)
    y = shard.gather(run(cache, part_of(prompt, shard)))
    report(f"tensor parallel over {ranks} ranks", torch.equal(y, expected_prompt))

    # The first half of the ranks prefills and the second half decodes, each half in parallel.
    if half := ranks // 2:
        shard = Shard(SHAPE, rank % half, half)
        cache = df.StateCache([shard.weights(layer) for layer in weights], slots=2)
        if rank < half:
            y, expected = run(cache, part_of(prompt, shard)), expected_prompt
            send_slot(cache, 0, dst=rank + half)
        else:
            receive_slot(cache, 1, src=rank - half)
            tokens = part_of(reply, shard)
            steps = [run(cache, [x[t : t + 1] for x in tokens], 1) for t in range(NEW_TOKENS)]
            y, expected = torch.cat(steps, 1), expected_reply
        report(f"prefill on {half}, decode on {half}", torch.equal(y, shard.values(expected)))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
