"""Train sa_yolo and Ultralytics models from scratch on the same dataset and budget, with one evaluator for all.

The same command with the same --out resumes from the last complete epoch, and may add models or seeds.
"""

import argparse
import json
import math
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.accuracy import baseline_runs, study_runs
from benchmarks.accuracy.baseline_runs import EVERY_BATCH
from benchmarks.accuracy.budget import ComparisonSession, FinishedRun, TrainingBudget, read_training_cost
from benchmarks.harness import baseline, inputs, runner
from benchmarks.harness.baseline import SA_YOLO, ULTRALYTICS
from benchmarks.harness.report import BenchmarkReport, Row, Tables, build_argument_parser
from sa_yolo.core.errors import UserError
from sa_yolo.core.instances import Instances
from sa_yolo.data.detection_dataset import DetectionDataset
from sa_yolo.data.formats import read_dataset
from sa_yolo.evaluation.metrics import evaluate_detections
from sa_yolo.io import files
from sa_yolo.studies.directory import compute_dataset_digest
from sa_yolo.studies.results import PairedSummary, summarise_paired

UNFINISHED = 3  # the exit status when --minutes ran out
DATA = "data"
_CONDITIONS_FILE = "comparison.json"


def prepare_directory(directory: Path, dataset: DetectionDataset, budget: TrainingBudget) -> None:
    """Copy the dataset into a new `directory`. Reject a directory whose runs used another dataset or budget."""
    conditions = budget._asdict() | {"data": compute_dataset_digest(dataset)}
    if not (directory / _CONDITIONS_FILE).exists():
        files.check_no_overwrite(directory, [DATA, SA_YOLO, ULTRALYTICS])
        inputs.copy_as_yolo(dataset, directory / DATA)
        files.write_json(directory / _CONDITIONS_FILE, conditions)
    stored = json.loads((directory / _CONDITIONS_FILE).read_bytes())
    for key, value in conditions.items():
        if stored[key] != value:
            raise UserError(f"{directory} holds runs with another {key}. Choose another --out.")


def train_all_models(
    options: argparse.Namespace, directory: Path, budget: TrainingBudget, session: ComparisonSession
) -> list[FinishedRun]:
    """Interleave sa_yolo and the baseline by seed, so that drift affects both and an interrupted run has both."""

    def complete_baseline(model: str, seed: int) -> FinishedRun | None:
        run_directory = directory / ULTRALYTICS / model / f"seed-{seed}"
        return baseline_runs.complete_run(model, seed, directory / DATA, run_directory, budget, options.split, session)

    max_seed_count = max(options.seeds, options.baseline_seeds)
    seeds_per_round = 1 if session.jobs == 1 else max_seed_count  # several jobs need several runs to choose from
    sa_yolo_runs: list[FinishedRun] = []
    ultralytics_runs: list[FinishedRun | None] = []
    for first in range(0, max_seed_count, seeds_per_round):
        end = first + seeds_per_round
        if options.architectures and first < options.seeds:
            seeds = min(end, options.seeds)
            runs = study_runs.complete_study(
                options.architectures, seeds, directory / DATA, directory / SA_YOLO, budget, options.split, session
            )
            sa_yolo_runs = runs or sa_yolo_runs
        with ThreadPoolExecutor(session.jobs) as pool:
            baseline_seeds = range(first, min(end, options.baseline_seeds))
            futures = [
                pool.submit(complete_baseline, model, seed) for seed in baseline_seeds for model in options.baselines
            ]
        ultralytics_runs += [future.result() for future in futures]
    return sa_yolo_runs + [run for run in ultralytics_runs if run is not None]


def evaluate_run(run: FinishedRun, dataset: DetectionDataset, split: str, budget: TrainingBudget) -> Row:
    """Evaluate a run with sa_yolo's evaluator, and return its result row."""
    images = dataset.splits[split]
    detections = [run.detections.get(str(index), Instances.create_empty()) for index in range(len(images))]
    metrics = evaluate_detections(images, detections, dataset.class_names).metrics
    row = {"side": run.side, "model": run.model, "seed": run.seed, "split": split}
    row |= {"mAP50": metrics["map50"], "mAP50-95": metrics["map50_95"]}
    row |= {
        f"AP50 {name}": class_metrics["map50"]
        for name, class_metrics in metrics["per_class"].items()
        if class_metrics["boxes"]
    }
    return row | read_training_cost(run.directory, budget) | {"own_map50": run.own_map50}


def build_tables(rows: list[Row]) -> Tables:
    """Return means and deviations over seeds, and each sa_yolo model's lead over the best and the fastest baseline."""
    keys = [key for key in rows[0] if "AP50" in key] + ["seconds"]
    by_model: dict[tuple[str, str], list[Row]] = defaultdict(list)
    for row in rows:
        by_model[row["side"], row["model"]].append(row)
    summaries = {}
    overview = []
    for (side, model), model_rows in by_model.items():
        summaries[side, model] = {
            key: summarise_paired({row["seed"]: row[key] for row in model_rows}, {}) for key in keys
        }
        cells = {key: format_summary(key, summary) for key, summary in summaries[side, model].items()}
        overview.append({"side": side, "model": model, "seeds": len(model_rows)} | cells)

    baseline_summaries = [summary for (side, _), summary in summaries.items() if side == ULTRALYTICS]
    leads = []
    for (side, model), model_summary in summaries.items():
        if side == SA_YOLO and baseline_summaries:
            best_map50 = max(summary["mAP50"].mean for summary in baseline_summaries)
            lead = {"model": model, "points of mAP50": f"{100 * (model_summary['mAP50'].mean - best_map50):+.1f}"}
            if _are_times_comparable(rows):
                lead["speed"] = (
                    min(summary["seconds"].mean for summary in baseline_summaries) / model_summary["seconds"].mean
                )
            leads.append(lead)
    return {f"On the {rows[0]['split']} split": overview, "Lead over the best baseline": leads}


def format_summary(key: str, summary: PairedSummary) -> str:
    """Format a mean, with its standard deviation if there are several runs."""
    if math.isnan(summary.mean):
        return "unknown"
    digits = 0 if key == "seconds" else 3
    if math.isnan(summary.std):
        return f"{summary.mean:.{digits}f}"
    return f"{summary.mean:.{digits}f} ± {summary.std:.{digits}f}"


def _are_times_comparable(rows: list[Row]) -> bool:
    """Return whether every run was timed, and all on one kind of device."""
    return len({row["trained_on"] for row in rows}) == 1 and all(row["seconds"] > 0 for row in rows)


def run_comparison(options: argparse.Namespace) -> int:
    """Run the comparison, and return the exit status."""
    session = ComparisonSession(time.time() + 60 * options.minutes, options.jobs)
    budget = TrainingBudget(options.image_size, options.batch_size, options.epochs)
    dataset = read_dataset(options.data)
    for split in ("train", "val", options.split):
        if not dataset.splits[split]:
            raise UserError(f"{options.data} has no {split} split. `sa-yolo split` writes one to give instead.")
    if options.baselines and not baseline.is_installed():
        raise UserError(f"{baseline.MISSING_MESSAGE} With an empty --peers, only sa_yolo models run.")
    report = BenchmarkReport("accuracy", options)
    prepare_directory(report.directory, dataset, budget)

    runs = train_all_models(options, report.directory, budget, session)
    rows = [evaluate_run(run, dataset, options.split, budget) for run in runs]
    if rows:
        report.finish([row | budget._asdict() for row in rows], build_tables(rows))
    planned = len(options.architectures) * options.seeds + len(options.baselines) * options.baseline_seeds
    if len(rows) < planned:
        print(f"{planned - len(rows)} of {planned} runs are unfinished. Run it again with --out {report.directory}")
        return UNFINISHED
    timed = [row for row in rows if row["seconds"] > 0]
    runner.require_equal_threads((f"{row['side']} {row['model']}, seed {row['seed']}", row["threads"]) for row in timed)
    return 0


def main(arguments: list[str] | None = None) -> int | str:
    parser = build_argument_parser(__doc__, has_efforts=False)
    parser.prog = "python -m benchmarks.accuracy"
    parser.add_argument("data", type=Path, help="a dataset with splits, or an output directory of `split`")
    parser.add_argument(
        "--ours", dest="architectures", help="sa_yolo architectures", nargs="*", default=["sa-yolo11n"], metavar="ARCH"
    )
    parser.add_argument(
        "--peers",
        dest="baselines",
        nargs="*",
        default=["yolo11n", f"yolo11n{EVERY_BATCH}", f"yolo26n{EVERY_BATCH}"],
        metavar="ARCH",
        help=f"Ultralytics baselines; the suffix {EVERY_BATCH} steps the optimizer after every batch",
    )
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--peer-seeds", dest="baseline_seeds", type=int, help="by default --seeds")
    parser.add_argument("--image-size", type=int, default=416)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--epochs", type=int, default=60)
    parser.add_argument("--split", choices=("test", "val"), default="test")
    parser.add_argument("--minutes", type=float, default=math.inf, help="stop at the first epoch's end after this")
    parser.add_argument("--jobs", type=int, default=1, help="concurrent runs; with more than one, none is timed")
    options = parser.parse_args(arguments)
    options.baseline_seeds = options.baseline_seeds or options.seeds
    options.architectures = list(dict.fromkeys(options.architectures))
    options.baselines = list(dict.fromkeys(options.baselines))
    try:
        return run_comparison(options)
    except UserError as error:
        return str(error)
