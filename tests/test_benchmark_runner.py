"""The runner gives cases equal thread counts, interleaves them, and does not time their waiting."""

import argparse
import os
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from benchmarks.harness import runner
from benchmarks.harness.baseline import SA_YOLO, ULTRALYTICS


def run_mock_case(timer, name, log_path, seconds=0.0, lowers_threads_to=None, fails=False):
    """A worker function. A mock of torch keeps its start-up fast."""
    counts = [int(os.environ["OMP_NUM_THREADS"])]
    cuda = SimpleNamespace(is_initialized=lambda: False)
    sys.modules["torch"] = SimpleNamespace(get_num_threads=lambda: counts[-1], cuda=cuda)
    for _ in range(2):
        with timer.time_iteration():
            with open(log_path, "a") as file:
                file.write(name)
            if fails:
                raise RuntimeError("simulated failure")
            time.sleep(seconds)
            counts.append(counts[0] if lowers_threads_to is None else lowers_threads_to)
            timer.record_threads()
            counts.pop()


def run_two_cases(first_arguments, second_arguments, *flags):
    parser = argparse.ArgumentParser()
    runner.add_options(parser)
    shared_arguments = {"log_path": Path("log_path").resolve()}
    cases = [
        runner.BenchmarkCase(SA_YOLO, "a", run_mock_case, shared_arguments | {"name": "a"} | first_arguments),
        runner.BenchmarkCase(ULTRALYTICS, "b", run_mock_case, shared_arguments | {"name": "b"} | second_arguments),
    ]
    return cases, runner.run_cases(cases, parser.parse_args(flags))


def test_runner_excludes_waiting_from_interleaved_cases():
    _, (fast, slow) = run_two_cases({}, {"seconds": 0.5})
    assert Path("log_path").read_text() == "abab"
    assert fast.compute_median_seconds() < 0.5 <= slow.compute_median_seconds()
    assert fast.build_row()["threads"] == slow.build_row()["threads"] > 0


def test_one_at_a_time_disables_interleaving():
    run_two_cases({}, {}, "--one-at-a-time")
    assert Path("log_path").read_text() == "aabb"


def test_runner_detects_temporary_thread_change():
    with pytest.raises(SystemExit, match=r"thread counts differed.*Ultralytics, b used \[0, "):
        run_two_cases({}, {"lowers_threads_to": 0})


@pytest.mark.parametrize("thread_counts", [[1], [1, 2], []])
def test_require_equal_threads_rejects_mismatch(thread_counts):
    runner.require_equal_threads([("sa_yolo", [2]), ("baseline", [2])])
    with pytest.raises(SystemExit, match="thread counts differed"):
        runner.require_equal_threads([("sa_yolo", [2]), ("baseline", thread_counts)])


def test_failed_case_does_not_stop_others(capsys):
    cases, results = run_two_cases({"fails": True}, {})
    assert [result.case.side for result in results] == [ULTRALYTICS]
    assert "simulated failure" in capsys.readouterr().err
    with pytest.raises(SystemExit, match="sa_yolo, a"):
        runner.require_all_finished(cases, results)


def test_compute_speedups_compares_with_baseline_variants():
    times = [(SA_YOLO, "sa_yolo", 2.0), (ULTRALYTICS, "defaults", 8.0), (ULTRALYTICS, "tuned", 3.0)]
    rows = [{"side": side, "variant": variant, "seconds": seconds} for side, variant, seconds in times]
    expected = {"variant": "sa_yolo", "over its defaults": 4, "over its best": 1.5, "its best": "tuned"}
    assert runner.compute_speedups(rows, "seconds") == [expected]
