import multiprocessing
import os
import signal
import sys
import threading
import time
import warnings
from contextlib import closing, suppress
from pathlib import Path

import cv2
import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import DataLoader

from sa_yolo import UserError
from sa_yolo.config.settings import Augmentation
from sa_yolo.core.letterbox import Letterbox
from sa_yolo.data.formats import read_dataset
from sa_yolo.data.image_cache import ImageCache
from sa_yolo.data.loading import dataset, workers
from sa_yolo.data.loading.augmentation import Augmenter
from sa_yolo.data.loading.loader import EvaluationLoader, TrainingLoader
from tests.support import start_python

IMAGE_COUNT = 14
BATCH_SIZE = 4
requires_fork = pytest.mark.skipif(sys.platform != "linux", reason="workers are forked only on Linux")


@pytest.fixture(params=[pytest.param("fork", marks=requires_fork), "threads"])
def worker_kind(request, monkeypatch):
    monkeypatch.setattr(workers, "CAN_FORK", request.param == "fork")


@pytest.fixture
def training_dataset(scenes) -> dataset.TrainingDataset:
    train_images = read_dataset(scenes).splits["train"][:IMAGE_COUNT]
    return dataset.TrainingDataset(train_images, ImageCache(64), Augmenter(Augmentation(), (96, 64)), seed=3, epochs=9)


def create_sampler():
    return dataset.EpochSampler(IMAGE_COUNT, 3, 0, 0, 1)


def create_reference_loader(training_dataset):
    return DataLoader(training_dataset, BATCH_SIZE, sampler=create_sampler(), collate_fn=dataset.collate_batch)


def collect_batches(loader, epochs):
    batches = []
    for epoch in epochs:
        loader.sampler.set_epoch(epoch)
        batches += loader
    return batches


def assert_batches_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_stride=True, check_device=False)


def is_running(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def list_worker_pids(loader):
    return [process._pid for process in loader._pool._processes]


@pytest.mark.parametrize("worker_count", [0, 1, 3])
@pytest.mark.parametrize("is_weighted", [False, True])
def test_training_loader_matches_torch_dataloader(training_dataset, worker_kind, worker_count, is_weighted):
    reference = create_reference_loader(training_dataset)
    with closing(TrainingLoader(training_dataset, create_sampler(), BATCH_SIZE, worker_count)) as loader:
        for sampler in (loader.sampler, reference.sampler) if is_weighted else ():
            sampler.compute_weights = lambda sampler=sampler: np.roll(np.arange(IMAGE_COUNT), sampler.epoch) / 91
        expected = collect_batches(reference, [0, 1, 5, 5])
        training_dataset.cache.preload_images(training_dataset.images)
        next(iter(loader))  # an abandoned epoch
        assert_batches_equal(collect_batches(loader, [0, 1, 5, 5]), expected)
        assert len(loader) == len(reference)


def test_training_loader_applies_set_epoch_after_iter(training_dataset):
    with closing(TrainingLoader(training_dataset, create_sampler(), BATCH_SIZE, 2)) as loader:
        iterator = iter(loader)
        loader.sampler.set_epoch(2)
        assert_batches_equal(list(iterator), collect_batches(create_reference_loader(training_dataset), [2]))


def test_training_loader_prefetches_next_epoch(training_dataset, monkeypatch):
    requests = []
    submit = workers.WorkerPool.submit
    monkeypatch.setattr(
        workers.WorkerPool, "submit", lambda pool, keys, buffer: requests.append(keys) or submit(pool, keys, buffer)
    )
    with closing(TrainingLoader(training_dataset, create_sampler(), BATCH_SIZE, 1, max_batch_count=3)) as loader:
        assert len(collect_batches(loader, [0, 1])) == 6
    assert [keys[0].epoch for keys in requests] == [0, 0, 0, 1, 1, 1, 2, 2]


def test_evaluation_loader_repeats_batches_of_different_shapes(training_dataset, worker_kind):
    sizes = [64] * 3 + [128] * 2
    letterboxes = [
        Letterbox(image.width, image.height, size) for image, size in zip(training_dataset.images, sizes, strict=False)
    ]
    evaluation_dataset = dataset.EvaluationDataset(training_dataset.images, letterboxes, training_dataset.cache)
    batches = [[0, 1], [2], [3, 4], [0, 1]]
    expected = list(DataLoader(evaluation_dataset, batch_sampler=batches, collate_fn=dataset.collate_batch))
    with closing(EvaluationLoader(evaluation_dataset, batches, 8)) as loader:
        assert_batches_equal([*loader, *loader], expected * 2)


class TwoArgumentError(Exception):
    def __init__(self, path, reason):
        super().__init__(f"{path}: {reason}")


@pytest.mark.parametrize("error", [UserError("a.jpg: truncated"), TwoArgumentError("a.jpg", "truncated")])
def test_worker_exception_reaches_consumer(training_dataset, worker_kind, monkeypatch, error):
    def raise_error(image):
        raise error

    monkeypatch.setattr(training_dataset.cache, "load_image", raise_error)
    expected_types = UserError if isinstance(error, UserError) else (TwoArgumentError, RuntimeError)
    loader = TrainingLoader(training_dataset, create_sampler(), BATCH_SIZE, 2)
    with closing(loader), pytest.raises(expected_types, match=r"a\.jpg: truncated"):
        list(loader)


@requires_fork
def test_killed_worker_raises_error(training_dataset):
    with closing(TrainingLoader(training_dataset, create_sampler(), BATCH_SIZE, 2)) as loader:
        iter(loader)
        os.kill(list_worker_pids(loader)[0], signal.SIGKILL)
        with pytest.raises(UserError, match=r"exited unexpectedly.*--data\.workers"):
            collect_batches(loader, range(4))


@requires_fork
def test_workers_ignore_process_group_signals(training_dataset):
    with closing(TrainingLoader(training_dataset, create_sampler(), BATCH_SIZE, 1)) as loader:
        iter(loader)
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            os.kill(list_worker_pids(loader)[0], signal_number)
        assert len(collect_batches(loader, [0, 1])) == 8


@requires_fork
def test_fork_preserves_parent_state(training_dataset):
    original_thread_count = cv2.getNumThreads()
    cv2.setNumThreads(3)
    cv2.GaussianBlur(np.zeros((2000, 2000), np.uint8), (5, 5), 0)  # starts OpenCV's thread pool
    loaders = [TrainingLoader(training_dataset, create_sampler(), BATCH_SIZE, 1) for _ in range(2)]
    with warnings.catch_warnings(record=True) as caught, closing(loaders[0]), closing(loaders[1]):
        warnings.simplefilter("always")
        assert_batches_equal(list(loaders[0]), list(loaders[1]))
    thread_count = cv2.getNumThreads()
    cv2.setNumThreads(original_thread_count)
    assert thread_count == 3
    assert not [warning for warning in caught if "fork" in str(warning.message)]
    assert signal.SIGINT not in signal.pthread_sigmask(signal.SIG_BLOCK, ())


@requires_fork
def test_failed_fork_falls_back_to_threads(training_dataset, monkeypatch):
    def refuse_fork():
        raise BlockingIOError("Resource temporarily unavailable")

    monkeypatch.setattr(os, "fork", refuse_fork)
    with closing(TrainingLoader(training_dataset, create_sampler(), BATCH_SIZE, 2)) as loader:
        assert_batches_equal(list(loader), list(create_reference_loader(training_dataset)))


@requires_fork
def test_loader_runs_in_daemonic_process(training_dataset):
    loader = TrainingLoader(training_dataset, create_sampler(), BATCH_SIZE, 1)
    process = multiprocessing.get_context("fork").Process(target=lambda: (list(loader), loader.close()), daemon=True)
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        process.start()
    process.join()
    assert process.exitcode == 0


def test_close_stops_workers(training_dataset, worker_kind):
    threads_before = set(threading.enumerate())
    loader = TrainingLoader(training_dataset, create_sampler(), BATCH_SIZE, 2)
    for _ in range(2):  # a closed loader restarts
        next(iter(loader))
        pids = list_worker_pids(loader)
        loader.close()
        assert not any(map(psutil.pid_exists, pids))
        assert set(threading.enumerate()) <= threads_before


@requires_fork
def test_workers_exit_after_parent_is_killed():
    Path("parent.py").write_text(
        "import time\n"
        "from sa_yolo.data.loading.workers import WorkerPool\n"
        "pool = WorkerPool(print, 3, 1)\n"
        "print(flush=True)\n"
        "time.sleep(600)\n"
    )
    with start_python("parent.py") as parent:
        parent.stdout.readline()
        pids = [child.pid for child in psutil.Process(parent.pid).children()]
        parent.kill()
        parent.communicate(timeout=60)  # returns when the workers have closed the inherited pipes
    assert len(pids) == 3
    deadline = time.monotonic() + 60
    while any(map(is_running, pids)):
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.cuda
@pytest.mark.parametrize("worker_count", [0, 3])
def test_pinned_batches_survive_delayed_copies(training_dataset, worker_count):
    uploaded = []
    with closing(
        TrainingLoader(training_dataset, create_sampler(), BATCH_SIZE, worker_count, pin_memory=True)
    ) as loader:
        torch.cuda._sleep(10**9)  # the host runs ahead of the copies, and drops each batch
        for epoch in range(4):
            loader.sampler.set_epoch(epoch)
            for batch in loader:
                assert all(tensor.is_pinned() for tensor in batch[:4])
                uploaded.append(dataset.DetectionBatch(*(tensor.cuda(non_blocking=True) for tensor in batch[:4])))
    assert_batches_equal(uploaded, collect_batches(create_reference_loader(training_dataset), range(4)))
