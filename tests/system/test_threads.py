"""Thread limits, and the serialized first call of an export runtime."""

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest
import torch

from sa_yolo import UserError
from sa_yolo.inference.runtimes import open_runtime
from sa_yolo.inference.runtimes.exported import OnnxRuntime, OpenVinoRuntime
from sa_yolo.system.offline import import_offline
from sa_yolo.system.parallel_batch import ParallelBatchRunner
from sa_yolo.system.process import count_usable_cores
from sa_yolo.system.threads import limit_threads, serialize_first_call

INPUTS = np.zeros((8, 64, 64, 3), np.uint8)


def get_thread_counts():
    return torch.get_num_threads(), cv2.getNumThreads(), count_usable_cores()


def test_limit_threads_restores_counts_after_error():
    before = get_thread_counts(), dict(os.environ)
    with limit_threads(2):
        outer = get_thread_counts()
        with pytest.raises(KeyError), limit_threads(1):  # noqa: PT012
            assert get_thread_counts() == (1, 1, 1)
            assert os.environ["OMP_NUM_THREADS"] == "1"
            raise KeyError
        assert get_thread_counts() == outer
    assert (get_thread_counts(), dict(os.environ)) == before


def test_limit_threads_rejects_zero():
    with pytest.raises(UserError, match="--threads"), limit_threads(0):
        pass


def test_export_runtimes_receive_thread_limit(exports, monkeypatch):
    thread_counts = []
    core = import_offline("openvino").Core
    compile_model = core.compile_model
    open_session = OnnxRuntime._create_session

    def compile_spy(*arguments):
        compiled = compile_model(*arguments)
        thread_counts.append(compiled.get_property("INFERENCE_NUM_THREADS"))
        return compiled

    def session_spy(runtime, options):
        thread_counts.append(options.intra_op_num_threads)
        return open_session(runtime, options)

    monkeypatch.setattr(core, "compile_model", compile_spy)
    monkeypatch.setattr(OnnxRuntime, "_create_session", session_spy)
    with limit_threads(1):
        runtimes = [open_runtime(path) for path in exports.values()]
    for runtime in runtimes:
        runtime(INPUTS[:1])
        assert "1 thread)" in runtime.device_line
    assert thread_counts == [1, 1, 1]


@pytest.mark.parametrize(("format", "runtime_class"), [("onnx", OnnxRuntime), ("openvino", OpenVinoRuntime)])
def test_streams_wait_for_first_call(exports, monkeypatch, format, runtime_class):
    """Two first calls at once can deadlock inside OpenVINO's binding, even if they are calls of two models."""
    events = []
    barrier = threading.Barrier(2, timeout=60)

    def run_session(inputs):
        events.append("start")
        time.sleep(0.05)
        events.append("end")
        return inputs[:, 0], inputs[:, 0]

    def detect(runtime):
        barrier.wait()
        return runtime(INPUTS)

    monkeypatch.setattr("sa_yolo.inference.runtimes.exported.count_usable_cores", lambda: 4)
    monkeypatch.setattr(runtime_class, "_open_session", lambda *_: run_session)
    runtimes = [open_runtime(exports[format]) for _ in range(2)]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(detect, runtimes))
    assert events[:2] == ["start", "end"]
    assert "start start" in " ".join(events), "later calls run concurrently"


def test_failed_call_does_not_count_as_first():
    running = []

    def run_task(fails):
        if fails:
            raise KeyError
        running.append(None)
        time.sleep(0.05)
        return len(running)

    guarded = serialize_first_call(run_task)
    with pytest.raises(KeyError):
        guarded(True)
    with ThreadPoolExecutor(3) as pool:
        assert min(pool.map(guarded, [False] * 3)) == 1


@pytest.mark.skipif(not torch.backends.openmp.is_available(), reason="requires OpenMP")
@pytest.mark.parametrize(
    ("threads", "image_count", "expected"), [(2, 5, [1] * 5), (4, 2, [2, 2]), (2, 1, [2]), (3, 2, [3, 3])]
)
def test_parallel_batch_preserves_global_thread_count(threads, image_count, expected):
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        outputs, thread_counts = ParallelBatchRunner().run_batch(
            lambda part: (part, np.full(len(part), torch.get_num_threads())), np.arange(image_count)
        )
        with ThreadPoolExecutor(1) as new_thread:
            assert new_thread.submit(torch.get_num_threads).result() == torch.get_num_threads() == threads
    finally:
        torch.set_num_threads(before)
    assert (outputs.tolist(), thread_counts.tolist()) == (list(range(image_count)), expected)
