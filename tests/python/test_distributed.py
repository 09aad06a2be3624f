"""Shards in one process, and slots and the example between processes on loopback."""

import os
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import deltafold as df
from deltafold.distributed import Shard, receive_slot, send_slot
from helpers import assert_same_bits
from seeded import gdn_inputs, gdn_pools, gdn_weights

SHAPE = df.GdnShape(key_heads=4, value_heads=12, key_size=32, value_size=48)
EXAMPLE = Path(__file__).parents[2] / "examples" / "several_ranks.py"
orders = pytest.mark.parametrize("order", ["grouped", "tiled"])


@pytest.fixture
def loopback(monkeypatch):
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        monkeypatch.setenv(name, "lo0" if sys.platform == "darwin" else "lo")


def part_of(inputs, shard):
    return [shard.channels(inputs[0]), *map(shard.values, inputs[1:])]


def used_cache(shape=SHAPE, device="cpu", seed=0):
    """Slot 1 has a prompt, accepted tokens in its journal, and verified ones that do not count."""
    weights = [gdn_weights(shape, device, seed=seed + layer) for layer in range(2)]
    cache = df.StateCache(weights, 2, write_back_after=8)
    for layer in range(2):
        cache.prefill(layer, *gdn_inputs(shape, 20, device), [1])
        cache.verify(layer, *gdn_inputs(shape, 4, device), [1])
    cache.commit([1], [3])
    cache.verify(0, *gdn_inputs(shape, 2, device), [1])
    return cache


def exports(cache, slot):
    return [tensor for layer in range(2) for tensor in cache.export(layer, slot)]


@orders
@pytest.mark.parametrize("ranks", [1, 2, 4])
@pytest.mark.parametrize("tokens", [3, 40])
def test_a_shard_has_the_bits_of_the_whole_layer(device, order, ranks, tokens):
    shape = SHAPE._replace(head_order=order)
    conv, a_log, dt_bias, norm = gdn_weights(shape, device).tensors().values()
    conventions = {"negative_exp_A_log": -a_log.exp(), "norm_adds_one": True, "norm_eps": 1e-3}
    weights = df.GdnWeights(
        conv[:, None], None, dt_bias, norm, 4, "silu", head_order=order, **conventions
    )
    inputs, (state, history) = gdn_inputs(shape, tokens, device, torch.bfloat16), gdn_pools(weights)
    shards = [Shard(shape, rank, ranks) for rank in range(ranks)]
    pools = [(shard.values(state, 1), shard.channels(history)) for shard in shards]
    y = df.gdn(weights, *inputs, state, history, exact=True)
    for shard, own in zip(shards, pools, strict=True):
        part = df.gdn(shard.weights(weights), *part_of(inputs, shard), *own, exact=True)
        expected = (shard.values(y), shard.values(state, 1), shard.channels(history))
        assert_same_bits((part, *own), expected)


@orders
def test_the_shards_hold_every_head_and_channel_once(order):
    shards = [Shard(SHAPE._replace(head_order=order), rank, 2) for rank in range(2)]
    for take, size in ((Shard.channels, SHAPE.channels), (Shard.values, SHAPE.value_heads)):
        taken = torch.cat([take(shard, torch.arange(size)) for shard in shards])
        assert sorted(taken.tolist()) == list(range(size))


@orders
def test_a_sharded_cache_continues_the_whole_one(device, order):
    shape = SHAPE._replace(head_order=order)
    whole, shard, inputs = (
        used_cache(shape, device),
        Shard(shape, 1, 2),
        gdn_inputs(shape, 8, device),
    )
    part = shard.cache(whole)
    for layer in range(2):
        y = part.verify(layer, *part_of(inputs, shard), [1, 0])
        assert_same_bits(y, shard.values(whole.verify(layer, *inputs, [1, 0])))


def test_what_does_not_divide_or_fit_is_refused():
    with pytest.raises(ValueError, match="4 key heads cannot be divided among 3 ranks"):
        Shard(SHAPE, 0, 3)
    with pytest.raises(ValueError, match="rank must be"):
        Shard(SHAPE, 2, 2)
    shard = Shard(SHAPE, 0, 2)
    with pytest.raises(ValueError, match="must have size 12 or 576, not 6"):
        shard.values(torch.zeros(3, 6))
    with pytest.raises(ValueError, match="this is a shard of"):
        shard.weights(gdn_weights(SHAPE._replace(head_order="tiled")))


def on_two_ranks(rank, store, sender_device):
    torch.set_num_threads(1)
    limit = timedelta(seconds=30)
    dist.init_process_group("gloo", f"file://{store}", limit, world_size=2, rank=rank)
    shape = SHAPE._replace(head_order="tiled")
    shard, device = Shard(shape, 1, 2), sender_device if rank == 0 else "cpu"
    cache = used_cache(shape, device)

    def hand_over(target, source_slot=1, target_slot=0, **options):
        if rank == 0:
            send_slot(cache, source_slot, 1, **options)
        else:
            receive_slot(target, target_slot, 0)

    other_model = used_cache(shape, seed=5)
    for target, options, match in (
        (other_model, {}, "weights_sha256"),
        (other_model, {"shard": shard}, "key_heads"),
        (Shard(shape, 0, 2).cache(cache), {"shard": shard}, "another model or shard"),
        (cache, {"source_slot": 2}, "from 0 to 1"),
        (cache, {"target_slot": -1}, "from 0 to 1"),
    ):
        before = exports(target, 0)
        with pytest.raises(ValueError, match=match):
            hand_over(target, **options)
        assert_same_bits(exports(target, 0), before)
    with pytest.raises(ValueError, match="both want to send"):
        send_slot(cache, 0, 1 - rank)
    with pytest.raises(ValueError, match="not another rank"):
        send_slot(cache, 0, rank)

    # Inputs are seeded by device, so the expected slot travels too, as plain tensors.
    part = shard.cache(cache)
    sent = [[x.cpu() for x in exports(source, 1)] for source in (cache, part)]
    dist.broadcast_object_list(sent, 0)
    hand_over(cache)
    hand_over(part, shard=shard)
    if rank == 1:
        assert_same_bits(exports(cache, 0) + exports(part, 0), sent[0] + sent[1])

    own, y = Shard(shape, rank, 2), gdn_inputs(shape, 3)[1]
    assert_same_bits(own.gather(own.values(y)), y)
    with pytest.raises(ValueError, match="this is shard"):
        Shard(shape, 1 - rank, 2).gather(own.values(y))
    dist.destroy_process_group()


def test_a_slot_moves_or_both_ranks_raise(device, loopback, tmp_path):
    torch.multiprocessing.spawn(on_two_ranks, (tmp_path / "store", device), nprocs=2)


def torchrun(ranks, *options):
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    done = subprocess.run(
        [*launcher, *rendezvous, EXAMPLE, *options],
        env=environment,
        capture_output=True,
        text=True,
        timeout=180,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.count("the bits of one rank")


@pytest.mark.parametrize("ranks", [2, 4])
def test_the_example(loopback, ranks):
    assert torchrun(ranks) == 2


def test_the_example_on_nccl(cuda, loopback):
    ranks = min(torch.cuda.device_count(), 2)
    assert torchrun(ranks, "--device=cuda") == ranks
