"""End-to-end `test` on 2,000 synthetic 640x360 images, with imports and a cold cache, against Ultralytics' `val`.

The weights are untrained, so at the evaluation threshold every image has 300 detections: the worst case for both.
"""

import tempfile
from pathlib import Path

import sa_yolo
from benchmarks.harness import baseline, inputs, runner, threads, untrained
from benchmarks.harness.baseline import SA_YOLO, ULTRALYTICS
from benchmarks.harness.report import BenchmarkReport, build_argument_parser
from benchmarks.harness.timer import Timer
from sa_yolo.core.letterbox import Letterbox

IMAGE_COUNTS = {"full": 2000, "quick": 200, "tiny": 4}
BATCH_SIZE = 8


def evaluate_sa_yolo(timer: Timer, model: str, data: str, out: str) -> dict[str, int]:
    """A worker function. Unlike the baseline, it also writes plots and COCO files, and checks for data leakage."""
    with timer.time_iteration():
        threads.apply_cli_process_settings()
        scores = sa_yolo.evaluate(model, data, split="test", batch_size=BATCH_SIZE, out=out)
    return {"images": scores.images}


def evaluate_baseline(timer: Timer, model: str, data: str, out: str, size: int) -> None:
    """A worker function. Plots are off, because they would download a font."""
    settings = {"split": "test", "imgsz": size, "batch": BATCH_SIZE, "plots": False, "project": out}
    with timer.time_iteration():
        baseline.load_model(model, timer).val(data=f"{data}/data.yaml", device=baseline.get_device(), **settings)


def main(arguments: list[str] | None = None) -> None:
    from benchmarks.harness import roofline  # it imports torch, which must count in a worker's time

    parser = build_argument_parser(__doc__)
    runner.add_options(parser)
    parser.add_argument("--photos", dest="image_count", type=int, help="the number of test images")
    options = parser.parse_args(arguments)
    report = BenchmarkReport("scoring", options)
    count = options.image_count or IMAGE_COUNTS[options.effort]
    scale = "n" if options.effort == "tiny" else "s"
    size = 64 if options.effort == "tiny" else 416

    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        data = directory / "data"
        inputs.write_random_dataset(data, {"train": 2, "val": 2, "test": count})
        model = untrained.write_checkpoint(directory, f"sa-yolo11{scale}", size)
        cases = [
            runner.BenchmarkCase(
                SA_YOLO, "defaults", evaluate_sa_yolo, {"model": model, "data": data, "out": directory / SA_YOLO}
            )
        ]
        if runner.is_baseline_enabled(options):
            model = untrained.write_baseline_checkpoint(directory, f"yolo11{scale}", size)
            keywords = {"model": model, "data": data, "out": directory / ULTRALYTICS, "size": size}
            cases.append(runner.BenchmarkCase(ULTRALYTICS, "defaults", evaluate_baseline, keywords))
        results = runner.run_cases(cases, options)
    runner.require_all_finished(cases, results)
    assert results[0].measurements["images"] == count, "images were excluded, so the cases did different work"

    rows = [
        result.build_row(images=count, seconds=result.compute_median_seconds(warm_up_count=0)) for result in results
    ]
    width, height = Letterbox(*inputs.IMAGE_SIZE, size, "tight").input_size
    rows[0]["limit_s"] = roofline.estimate_min_seconds(f"sa-yolo11{scale}", count * width * height)
    report.finish(
        rows, {"Evaluating a split": rows, "Speedup over the baseline": runner.compute_speedups(rows, "seconds")}
    )


if __name__ == "__main__":
    main()
