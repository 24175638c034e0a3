import errno
import pickle
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

from sa_yolo.training import checkpoint_io, snapshot
from sa_yolo.training.checkpoint_io import AtomicCheckpointIO

BEST, LAST = Path("best.ckpt"), Path("last.ckpt")


@pytest.fixture(params=["cpu", "staged cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request, monkeypatch):
    if request.param == "staged cpu":  # the code path of a GPU, without pinned memory and events
        monkeypatch.setattr(snapshot, "_STAGED_DEVICE_TYPE", "cpu")
    return request.param.split()[-1]


class BlockedDisk:
    """Blocks the first write until `release` is set, and records each written (path, epoch)."""

    def __init__(self, monkeypatch):
        self.started, self.release = threading.Event(), threading.Event()
        self.writes = []
        self._write_checkpoint = checkpoint_io._write_checkpoint
        monkeypatch.setattr(checkpoint_io, "_write_checkpoint", self.write_checkpoint)

    def write_checkpoint(self, checkpoint, paths):
        self.started.set()
        assert self.release.wait(60)
        self._write_checkpoint(checkpoint, paths)
        self.writes += [(path, int(checkpoint["epoch"])) for path in paths]


def create_checkpoint(device):
    torch.manual_seed(0)
    network = torch.nn.Sequential(torch.nn.Conv2d(3, 5, 3), torch.nn.BatchNorm2d(5))
    network.to(device, memory_format=torch.channels_last)
    values = torch.arange(24, device=device)
    return {
        "state_dict": network.state_dict(),
        "tensors": [values.bfloat16()[:3], values > 3, values.view(4, 6)[:, ::2], values[:0], network[0].bias],
        "optimizer": {0: {"step": torch.tensor(2.0), "betas": (0.9, 0.999)}},
        "history": [{"epoch": 1}],
    }


def test_save_is_isolated_from_in_place_updates(device, monkeypatch):
    disk = BlockedDisk(monkeypatch)
    checkpoint, expected = create_checkpoint(device) | {"epoch": 1}, create_checkpoint(device) | {"epoch": 1}
    plugin = AtomicCheckpointIO()
    plugin.save_checkpoint(checkpoint, LAST, [BEST, LAST])
    for tensor in [*checkpoint["state_dict"].values(), *checkpoint["tensors"], checkpoint["optimizer"][0]["step"]]:
        tensor.data.zero_()
    checkpoint["history"][0]["epoch"] = 2
    disk.release.set()
    plugin.wait()

    loaded = torch.load(LAST, weights_only=True)
    torch.testing.assert_close(loaded, expected, rtol=0, atol=0, check_device=False)
    assert BEST.read_bytes() == LAST.read_bytes()
    assert loaded["optimizer"][0]["betas"] == (0.9, 0.999)
    assert loaded["state_dict"]._metadata == expected["state_dict"]._metadata
    assert loaded["state_dict"]["0.weight"].stride() == expected["state_dict"]["0.weight"].stride()
    assert all(tensor.untyped_storage().nbytes() == tensor.nbytes for tensor in loaded["state_dict"].values())


def test_pending_writes_are_superseded_with_best_first(device, monkeypatch):
    disk = BlockedDisk(monkeypatch)
    plugin = AtomicCheckpointIO()
    epoch = torch.zeros((), device=device)
    for index in range(1, 21):
        plugin.save_checkpoint({"epoch": epoch.add_(1)}, LAST, [BEST, LAST] if index in (1, 3, 7) else [LAST])
        assert disk.started.wait(60)
    assert len(plugin._writer._snapshotter._host_buffers) <= 4
    disk.release.set()
    plugin.wait()
    assert disk.writes == [(BEST, 1), (LAST, 1), (BEST, 7), (LAST, 20)]
    assert [torch.load(path)["epoch"] for path in (BEST, LAST)] == [7, 20]


def test_snapshot_follows_changed_tensor_shapes(device):
    plugin = AtomicCheckpointIO()
    for size in (2, 300):
        plugin.save_checkpoint({"weight": torch.ones(size, device=device)}, LAST, [LAST])
        plugin.wait()
        assert torch.equal(torch.load(LAST)["weight"], torch.ones(size))
    plugin.release_buffers()
    assert isinstance(pickle.loads(pickle.dumps(plugin)), AtomicCheckpointIO)


def test_full_disk_raises_os_error_without_writing_last(monkeypatch):
    class FullFile:
        def __init__(self, file):
            self.file, self.flush = file, file.flush

        def write(self, data):
            if len(data) > 1000:
                raise OSError(errno.ENOSPC, "No space left on device")
            return self.file.write(data)

    @contextmanager
    def open_on_full_disk(path, durable):
        with replacing(path, durable) as file:
            yield FullFile(file) if path == BEST else file

    replacing = checkpoint_io.open_atomic
    monkeypatch.setattr(checkpoint_io, "open_atomic", open_on_full_disk)
    disk = BlockedDisk(monkeypatch)
    plugin = AtomicCheckpointIO()
    plugin.save_checkpoint({"epoch": 1, "weight": torch.ones(1000)}, LAST, [BEST, LAST])
    assert disk.started.wait(60)
    plugin.save_checkpoint({"epoch": 2}, LAST, [LAST])
    disk.release.set()
    with pytest.raises(OSError, match="No space left"):
        plugin.wait()
    assert not list(Path().iterdir())


@pytest.mark.cuda
def test_save_overlaps_graph_capture_without_synchronizing():
    weight = torch.ones(2**20, device="cuda")
    plugin = AtomicCheckpointIO()
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda._sleep(10**9)
    torch.cuda.set_sync_debug_mode("error")
    try:
        plugin.save_checkpoint({"weight": weight.add_(1)}, LAST, [LAST])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    with torch.cuda.stream(stream):
        graph.capture_begin(capture_error_mode="thread_local")
        weight.add_(1)
        plugin.wait()
        graph.capture_end()
    graph.replay()
    assert torch.load(LAST)["weight"].unique().tolist() == [2]
    assert weight.unique().tolist() == [3]
