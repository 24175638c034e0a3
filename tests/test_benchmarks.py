"""The kernel and speed benchmarks, each run end to end at tiny sizes."""

import csv
import os
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from PIL import Image

import benchmarks.__main__ as all_benchmarks
import sa_yolo.cli
from benchmarks.harness import baseline, footage, runner, timing
from benchmarks.harness.baseline import SA_YOLO, ULTRALYTICS
from benchmarks.harness.environment import ROOT
from benchmarks.kernel import eager_baselines, model_cost, op, op_summary
from benchmarks.speed import (
    commands,
    learning,
    mask_cost,
    prediction,
    reading,
    scoring,
    small_defect_cost,
    tiling,
    training,
)
from tests.kernels.test_values import compute_reference
from tests.support import build_labelled_image, run_python

requires_baseline = pytest.mark.skipif(not baseline.is_installed(), reason=baseline.MISSING_MESSAGE)


def run_benchmark(benchmark, *arguments):
    """Run `benchmark` at tiny sizes, and return the rows of its CSV file."""
    benchmark.main(["--tiny", "--out=out", *arguments])
    (path,) = Path("out").glob("*.csv")
    rows = list(csv.DictReader(path.read_text().splitlines()))
    assert all(row["device"] and row["torch"] for row in rows)
    return rows


@pytest.mark.parametrize(
    "implementation",
    [eager_baselines.simam_ws_indexed, eager_baselines.simam_ws_split, eager_baselines.simam_ws_vectorized],
)
@pytest.mark.parametrize("grid", [1, 2, 3])
def test_eager_baselines_match_reference(implementation, grid):
    x = torch.randn(2, 3, 10, 14)
    torch.testing.assert_close(implementation(x, grid), compute_reference(x, grid))


def test_peak_memory_counts_live_tensors():
    def work():
        for _ in range(3):
            torch.ones(2**20, device=timing.DEVICE).neg()

    assert timing.measure_peak_megabytes(work) == pytest.approx(8, abs=0.1)


def test_op_writes_result_files():
    rows = run_benchmark(op, "--cases=1", "--compile-seconds=0")
    assert {row["form"] for row in rows} == {"sa_yolo", "eager", "eager_split", "copy"}
    assert all(0 < float(row["p10_ms"]) <= float(row["p90_ms"]) for row in rows)
    peaks = {row["form"]: float(row["peak_mb"]) for row in rows if row["pass"] == op_summary.FORWARD_BACKWARD}
    assert peaks["copy"] < peaks["eager"]
    assert "geometric mean" in Path("out/op.tables.json").read_text()
    assert Path("out/op.png").stat().st_size > 10_000


def test_op_rejects_wrong_gradient():
    x = torch.randn(1, 2, 6, 6)
    implementations = {"sa_yolo": lambda x: eager_baselines.simam_ws_indexed(x, 3) + x - x.detach()}
    with pytest.raises(AssertionError, match="not close"):
        op.check_results(implementations, x, torch.ones_like(x), grid=3)


def test_op_speedup_uses_faster_compiled_implementation():
    case = {"shape": "1x1x1x1", "layout": "nchw", "grid": 3, "input_mb": 1, "peak_mb": 1.0}
    case |= {"pass": op_summary.FORWARD_BACKWARD, "clock": "graph"}
    times = {"sa_yolo": 1.0, "eager": 12.0, "compiled_one": 5.0, "compiled_other": 3.0}
    speeds, *_ = op_summary.build_tables(
        [case | {"form": implementation, "p50_ms": ms} for implementation, ms in times.items()]
    ).values()
    ratios = {row["rival"]: row["worst"] for row in speeds}
    assert ratios["forward+backward, eager"] == 12
    assert ratios["forward+backward, torch.compile, grid 3"] == 3


def test_report_logs_plot_to_wandb():
    arguments = ["--tiny", "--cases=1", "--compile-seconds=0", "--out=out", "--wandb=test"]
    run_python("-m", "benchmarks.kernel.op", *arguments, WANDB_MODE="offline", HOME=os.getcwd())
    assert {path.suffix for path in Path("out/wandb").glob("offline-run-*/files/media/*/*")} == {".json", ".png"}


def test_model_cost_is_relative_to_no_attention():
    rows = {row["model"]: row for row in run_benchmark(model_cost) if row["clock"] == "wall"}
    assert list(rows) == list(model_cost.list_attention_layers("auto"))
    assert float(rows[model_cost.BASELINE]["added_latency_percent"]) == 0
    assert all(float(row["added_low"]) <= float(row["added_high"]) for row in rows.values())
    assert Path("out/model_cost.png").exists()


def test_small_defect_cost_grows_with_each_module():
    plain, fused, deformable, _ = run_benchmark(small_defect_cost)
    assert float(plain["gflops"]) <= float(fused["gflops"]) <= float(deformable["gflops"])
    assert float(plain["step_peak_mb"]) < float(deformable["step_peak_mb"])


def test_mask_cost_times_traced_polygons():
    rows = run_benchmark(mask_cost, "--exports")
    assert [row["workload"] for row in rows] == [workload.name for workload in mask_cost.WORKLOADS]
    assert any(float(row["polygons"]) for row in rows)
    for row in rows:
        assert float(row["ratio"]) == pytest.approx(float(row["masks_ms"]) / float(row["boxes_ms"]), rel=1e-3)


def test_training_excludes_warm_up_epoch():
    row, *_ = run_benchmark(training, "--in-process")
    assert (row["side"], row["variant"]) == (SA_YOLO, "defaults")
    assert 0 < float(row["limit_epoch_s"]) < float(row["epoch_s"]) < float(row["projected_s"])
    assert int(row["threads"]) == torch.get_num_threads()


@requires_baseline
def test_baseline_trains_with_equal_threads():
    rows = run_benchmark(training)
    assert {row["side"] for row in rows} == {SA_YOLO, ULTRALYTICS}
    assert len({row["threads"] for row in rows}) == 1
    assert "over its best" in next(Path("out").glob("*.tables.json")).read_text()


def test_prediction_times_every_input():
    row, *_ = run_benchmark(prediction, "--in-process")
    assert all(float(row[name]) > 0 for name in prediction.INPUTS)


def test_prediction_evaluates_trained_weights(trained, demo_scenes):
    model = trained / "best.ckpt"
    row, skipping = run_benchmark(prediction, "--in-process", f"--data={demo_scenes}", f"--ours={model}")
    assert float(row["mAP50"]) > 0.3
    assert (skipping["one photo"], float(skipping["1080p video"]) > 0) == ("", True)


def test_learning_reports_time_to_accuracy():
    iterations = [{"seconds": seconds, "cpu_seconds": seconds} for seconds in (3, 2, 2)]
    measurements = {"map50": [0.1, 0.5, 0.4], "iterations": iterations, "total_seconds": 8, "threads": [2]}
    result = runner.BenchmarkResult(runner.BenchmarkCase(SA_YOLO, "small", print, {}), measurements)
    assert [learning.summarize_result(result, goal)["to_goal_s"] for goal in (0.1, 0.4, 0.6)] == [3, 5, None]


def test_flight_ground_truth_aligns_with_frames():
    pixels = np.zeros((90, 160, 3), np.uint8)
    pixels[30:50, 100:120] = 255
    Image.fromarray(pixels).save("a.png")
    flight = footage.PanningCamera([build_labelled_image([[100, 30, 120, 50]], [0], (160, 90), "a.png")] * 2, 320, 180)
    frame = list(flight.iterate_frames())[40]
    left, top, width, height = cv2.boundingRect(np.uint8(frame[..., 0] > 128))
    expected = flight.get_ground_truth().boxes[0] - np.tile(flight.get_origin(40), 2)
    np.testing.assert_allclose([left, top, left + width, top + height], expected, atol=1.5)


def test_reading_reports_expected_counts():
    rows = run_benchmark(reading, "--in-process")
    assert [(row["found"], row["expected"]) for row in rows] == [("20", "20"), ("19", "19")]


def test_scoring_evaluates_every_image():
    (row,) = run_benchmark(scoring, "--in-process")
    assert row["images"] == "4"
    assert float(row["limit_s"]) < float(row["seconds"])


def test_tiling_reports_tile_count():
    (row,) = run_benchmark(tiling, "--in-process")
    assert int(row["tiles"]) == 6
    assert float(row["limit_s"]) < float(row["seconds"])


def test_commands_times_real_processes(exports, monkeypatch):
    monkeypatch.setattr("benchmarks.harness.exports.write_export", lambda checkpoint, kind: exports["openvino"])
    check, usage = run_benchmark(commands, "--only=check", "--only=--help")
    assert float(check["small_s"]) > 0 < float(check["large_s"])
    assert (usage["command"], usage["large_s"]) == ("--help", "")


def test_image_commands_are_valid(trained, exports, scenes):
    image_directory = next((scenes / "images/test").iterdir())
    lines = commands.list_image_commands(scenes, image_directory, trained / "best.ckpt", exports["openvino"])
    for _, _, *arguments in lines.values():
        assert sa_yolo.cli.main([str(argument) for argument in arguments]) == 0


def test_main_runs_every_timed_benchmark(monkeypatch):
    calls = {}
    for name in all_benchmarks.BENCHMARKS:
        monkeypatch.setattr(f"benchmarks.{name}.main", lambda arguments, name=name: calls.update({name: arguments}))
    all_benchmarks.main(["--quick", "--out=out"])
    timed = {f"speed.{path.stem}" for path in (ROOT / "benchmarks/speed").glob("[a-z]*.py")}
    assert timed - set(calls) == {
        "speed.reviewing",
        "speed.learning",
        "speed.shortcuts",
    }  # a browser, or a real dataset
    assert all(arguments == [f"--out={Path('out').resolve()}", "--quick"] for arguments in calls.values())
