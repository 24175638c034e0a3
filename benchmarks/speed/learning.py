"""Time to accuracy: how soon each recipe reaches the final val mAP50 of Ultralytics' YOLO11s.

The baseline trains from scratch and steps its optimizer after every batch, which is its most accurate setting. The
trained weights stay in the output directory, for `benchmarks.speed.prediction`.
"""

from itertools import accumulate
from pathlib import Path
from typing import Any

from benchmarks.harness import baseline, inputs, runner
from benchmarks.harness.baseline import SA_YOLO, ULTRALYTICS
from benchmarks.harness.report import BenchmarkReport, Row, build_argument_parser
from benchmarks.harness.timer import Timer
from benchmarks.speed.training import train_sa_yolo
from sa_yolo.data.formats import read_dataset

RECIPES: dict[str, dict[str, Any]] = {
    "scratch": {"pretrained": "none"},
    "default": {"config": "default"},
    "small": {"config": "small"},
    "best": {"config": "best"},
}


def train_baseline(timer: Timer, arch: str, data: str, settings: dict[str, Any]) -> dict[str, Any]:
    """A worker function: train the baseline, and return each epoch's val mAP50."""
    scores = []

    def record_score(trainer: Any) -> None:
        scores.append(float(trainer.metrics["metrics/mAP50(B)"]))

    baseline.train_model(timer, arch, data, settings, on_model_save=record_score)
    return {"map50": scores}


def summarize_result(result: runner.BenchmarkResult, goal: float) -> Row:
    """Return a case's result row. Its seconds are those of the epochs, including validation."""
    scores = result.measurements["map50"]
    elapsed = list(accumulate(iteration["seconds"] for iteration in result.measurements["iterations"]))
    reached = next((seconds for seconds, score in zip(elapsed, scores, strict=True) if score >= goal), None)
    start_up = result.measurements["total_seconds"] - elapsed[-1]
    return result.build_row(
        epochs=len(scores), map50=max(scores), all_s=elapsed[-1], to_goal_s=reached, start_up_s=start_up
    )


def main(arguments: list[str] | None = None) -> None:
    parser = build_argument_parser(__doc__, has_efforts=False)
    runner.add_options(parser)
    parser.add_argument("data", type=Path, help="a dataset with a val split")
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=["scratch", "small"])
    parser.add_argument("--epochs", type=int, default=10, help="of each sa_yolo recipe")
    parser.add_argument("--peer-epochs", dest="baseline_epochs", type=int, default=30, help="of the baseline")
    parser.add_argument("--image-size", type=int, default=416)
    options = parser.parse_args(arguments)
    report = BenchmarkReport("learning", options)
    data = report.directory / "data"
    inputs.copy_as_yolo(read_dataset(options.data), data)

    cases = []
    for name in options.recipes:
        settings = {"epochs": options.epochs, "image_size": options.image_size, "out": report.directory / name}
        settings |= {"repeats": 1, "keep_leaks": True}  # as the baseline: no repeats, and the split unchanged
        cases.append(
            runner.BenchmarkCase(SA_YOLO, name, train_sa_yolo, {"data": data, "settings": settings | RECIPES[name]})
        )
    if runner.is_baseline_enabled(options):
        settings = {
            "epochs": options.baseline_epochs,
            "imgsz": options.image_size,
            "batch": 8,
            "nbs": 8,
            "cache": "ram",
        }
        settings |= {"deterministic": False, "project": report.directory, "name": "peer"}
        cases.append(
            runner.BenchmarkCase(
                ULTRALYTICS, "YOLO11s", train_baseline, {"arch": "yolo11s", "data": data, "settings": settings}
            )
        )
    results = runner.run_cases(cases, options)
    runner.require_all_finished(cases, results)

    goal = max(results[-1].measurements["map50"])  # the baseline's best, or else the last recipe's
    rows = [summarize_result(result, goal) for result in results]
    rows = [row | {"share of its time": row["to_goal_s"] and row["to_goal_s"] / rows[-1]["all_s"]} for row in rows]
    curves = [
        {"variant": result.case.variant, "epoch": epoch, "seconds": iteration["seconds"], "map50": score}
        for result in results
        for epoch, (iteration, score) in enumerate(
            zip(result.measurements["iterations"], result.measurements["map50"], strict=True), 1
        )
    ]
    report.finish(rows + curves, {f"Reaching a val mAP50 of {goal:.3f}": rows})


if __name__ == "__main__":
    main()
