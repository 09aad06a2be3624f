"""The files of StateCache: what they refuse, and what survives an interruption."""

import errno
import os
import resource
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file

import deltafold as df
from caches import LAYERS, SLOTS, contents, stack, used_cache
from deltafold import _state_file
from deltafold._golden import Draws
from helpers import SMALL, assert_same_bits
from seeded import gdn_inputs


def test_a_saved_state_continues_on_the_cpu(device, tmp_path):
    cache, path = used_cache(stack(device)), tmp_path / "state.safetensors"
    cache.save(path, slots=[3, 1])
    restored = df.StateCache(stack("cpu"), 3)
    restored.load(path, slots=[0, 2])
    inputs = gdn_inputs(SMALL, 8)
    for layer in range(LAYERS):
        expected = cache.verify(layer, *(part.to(device) for part in inputs), slots=[3, 1])
        assert_same_bits(restored.verify(layer, *inputs, slots=[0, 2]), expected)
    assert list(tmp_path.iterdir()) == [path]


def rewrite(path, change_tensors=dict, **metadata):
    with safe_open(path, framework="pt") as file:
        tensors = {name: file.get_tensor(name).clone() for name in ("states", "histories")}
        metadata = {**file.metadata(), **metadata}
    save_file(change_tensors(tensors), path, metadata)


def zero_a_kilobyte(path):
    used_cache(stack("cpu")).save(path)
    data = path.read_bytes()
    path.write_bytes(data[:-5000] + bytes(1024) + data[-3976:])


def save_with(path, **settings):
    """The same tensors, with other settings in the last layer alone."""
    first, last = stack("cpu")
    last = df.GdnWeights(**last.tensors(), key_heads=2, **{"gate": "sigmoid", **settings})
    df.StateCache([first, last], SLOTS).save(path)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-1]), "truncated"),
        (lambda path: path.write_bytes(b""), "truncated"),
        (lambda path: save_file({"weight": torch.zeros(1)}, path), "format is None"),
        (lambda path: rewrite(path, format_version="3"), "format_version is '3'"),
        (lambda path: rewrite(path, format_version="1"), "format_version is '1'"),
        (zero_a_kilobyte, "do not match data_sha256"),
        (lambda path: save_with(path, gate="silu"), "gate is 'sigmoid,silu'"),
        (lambda path: save_with(path, norm_eps=1e-5), "norm_eps"),
        (lambda path: save_with(path, norm_adds_one=True), "norm_adds_one"),
        (lambda path: rewrite(path, lambda t: {**t, "histories": t["histories"][1:]}), "damaged"),
        (lambda path: rewrite(path, lambda t: {"states": t["states"]}), "damaged"),
        (lambda path: used_cache(stack("cpu", layers=3)).save(path), "layers is '3'"),
        (lambda path: used_cache(stack("cpu", SMALL._replace(key_size=16))).save(path), "key_size"),
        (lambda path: used_cache(stack("cpu", first_seed=9)).save(path), "weights_sha256"),
    ],
)
def test_a_bad_file_is_refused_by_name(device, tmp_path, spoil, message):
    cache, path = used_cache(stack(device)), tmp_path / "chat.safetensors"
    df.StateCache(cache.weights, SLOTS).save(path)
    spoil(path)
    before = contents(cache)
    with pytest.raises(ValueError, match=rf"chat\.safetensors .*{message}"):
        cache.load(path)
    assert_same_bits(contents(cache), before)


@pytest.mark.parametrize("slots", [[0], [0, 0], [0, SLOTS]])
def test_loading_into_bad_slots_changes_nothing(tmp_path, slots):
    cache, path = used_cache(stack("cpu")), tmp_path / "state.safetensors"
    df.StateCache(cache.weights, 2).save(path)
    before = contents(cache)
    with pytest.raises(ValueError, match="slots"):
        cache.load(path, slots)
    assert_same_bits(contents(cache), before)


def test_a_file_of_version_1_loads_whole(device):
    """Release 0.1.0 saved the file from a cache filled as `expected` is here."""
    shape, draws = df.GdnShape(1, 2, 16, 16), Draws(torch.device(device), torch.float32)
    expected, loaded = (df.StateCache([draws.weights(shape)] * 2, 2) for _ in range(2))
    for layer in range(2):
        expected.prefill(layer, *draws.inputs(shape, 10 + 2 * layer), sequences=2)
    loaded.load(Path(__file__).parent / "data" / "state-version-1.safetensors")
    assert_same_bits(contents(loaded), contents(expected))


def test_ctrl_c_leaves_no_mixed_layers(tmp_path, monkeypatch):
    saved, cache, path = (
        used_cache(stack("cpu")),
        df.StateCache(stack("cpu"), SLOTS),
        tmp_path / "s",
    )
    saved.save(path)
    calls, import_ = [], cache.import_

    def interrupted(*arguments):
        calls.append(None)
        if len(calls) in (2, 3, 7):
            signal.default_int_handler(signal.SIGINT, None)
        import_(*arguments)

    monkeypatch.setattr(cache, "import_", interrupted)
    with pytest.raises(KeyboardInterrupt):
        cache.load(path)
    assert_same_bits(contents(cache), contents(saved))


def test_a_full_disk_is_an_os_error_and_keeps_the_old_file(tmp_path):
    cache, path = used_cache(stack("cpu")), tmp_path / "state.safetensors"
    path.write_bytes(b"old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
    try:
        with pytest.raises(OSError, match=r"state\.safetensors") as raised:
            cache.save(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert raised.value.errno == errno.EFBIG
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_killed_saves_do_not_pile_up(tmp_path):
    path = tmp_path / "state.safetensors"
    for _ in range(3):
        if (child := os.fork()) == 0:
            try:
                with _state_file.replacing(path) as draft:
                    draft.with_name(f"half-{os.getpid()}").write_bytes(b"half")
                    os.kill(os.getpid(), signal.SIGKILL)
            finally:
                os._exit(1)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
        assert len(list(tmp_path.rglob("half-*"))) == 1
    used_cache(stack("cpu")).save(path)
    assert list(tmp_path.iterdir()) == [path]


def test_saves_to_one_path_take_turns(tmp_path):
    cache, path = used_cache(stack("cpu")), tmp_path / "state.safetensors"
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(cache.save, [path] * 12))
    loaded = df.StateCache(cache.weights, SLOTS)
    loaded.load(path)
    assert_same_bits(contents(loaded), contents(cache))
    assert list(tmp_path.iterdir()) == [path]


def test_a_save_starts_while_the_one_before_removes_its_folder(tmp_path, monkeypatch):
    path, mkdir = tmp_path / "state", os.mkdir

    def taken_then_removed(*_):
        monkeypatch.setattr(os, "mkdir", mkdir)
        raise FileExistsError

    monkeypatch.setattr(os, "mkdir", taken_then_removed)
    with _state_file.replacing(path) as draft:
        draft.write_bytes(b"new")
    assert os.mkdir is mkdir
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"new"]


@pytest.mark.parametrize("linked", ["kept", "missing"])
def test_a_link_in_the_scratch_folders_place_is_refused(tmp_path, linked):
    path, kept = tmp_path / "state", tmp_path / "kept" / "file"
    kept.parent.mkdir()
    kept.touch()
    with _state_file.replacing(path) as draft:
        draft.write_bytes(b"old")
    draft.parent.symlink_to(linked)
    with pytest.raises(OSError, match="A link is in"):
        used_cache(stack("cpu")).save(path)
    assert kept.exists()
    assert path.read_bytes() == b"old"


def test_a_link_and_a_mode_are_kept(tmp_path):
    cache, file, link = used_cache(stack("cpu")), tmp_path / "file", tmp_path / "link"
    file.touch()
    cache.save(tmp_path / "new")
    assert (tmp_path / "new").stat().st_mode == file.stat().st_mode
    file.chmod(0o640)
    link.symlink_to("file")
    cache.save(link)
    assert link.is_symlink()
    assert file.stat().st_mode & 0o777 == 0o640
    cache.load(file)


def test_only_a_regular_file_is_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(OSError, match="Not a regular file"):
        used_cache(stack("cpu")).save(tmp_path / "pipe")
    assert (tmp_path / "pipe").is_fifo()
