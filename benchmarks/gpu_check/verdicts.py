"""Compare the steps' results with the accuracy and speed targets."""

import json
from pathlib import Path
from typing import NamedTuple

MIN_SYNTHETIC_MAP50 = 0.6
MIN_REAL_MAP50 = 0.05  # low, because the difficulty of the user's dataset is unknown


class SpeedTarget(NamedTuple):
    """The minimum of one ratio, and the cell of a step's tables that holds it."""

    title: str
    minimum: float
    step: str
    table: str  # a part of the table's title
    row: dict[str, str]  # cells that identify the row
    column: str


def _build_op_target(title: str, minimum: float, baseline_name: str) -> SpeedTarget:
    return SpeedTarget(
        f"SimAMWS {title}", minimum, "op", "Speedup", {"rival": baseline_name, "clock": "graph"}, "geometric mean"
    )


_DEFAULTS = {"variant": "defaults"}
_GRAPHS = {"variant": "CUDA graphs"}
TARGETS = (
    SpeedTarget("An epoch, over the baseline's defaults", 4, "training", "one epoch", _DEFAULTS, "over its defaults"),
    SpeedTarget("An epoch, over the baseline's best", 2, "training", "one epoch", _DEFAULTS, "over its best"),
    SpeedTarget(
        "A run with start-up, over the baseline's defaults", 4, "training", "start-up", _DEFAULTS, "over its defaults"
    ),
    SpeedTarget("A run with start-up, over the baseline's best", 2, "training", "start-up", _DEFAULTS, "over its best"),
    _build_op_target("over eager PyTorch", 10, "forward+backward, eager, grid 3"),
    _build_op_target("over torch.compile", 2, "forward+backward, torch.compile, grid 3"),
    _build_op_target("as a fraction of a copy's bandwidth", 0.8, "forward, copy, large inputs"),
    *(
        SpeedTarget(
            f"{name.capitalize()}, over the baseline's defaults", 4, "prediction", "baseline", row, "over its defaults"
        )
        for name in ("one frame", "one photo")
        for row in [_GRAPHS | {"input": name}]
    ),
    SpeedTarget("Tiled 18-megapixel images, over the eager path", 5, "tiling", "tiles", _GRAPHS, "over_host_path"),
)


class CheckVerdict(NamedTuple):
    """`is_good` is None if there was nothing to judge."""

    is_met: bool | None
    text: str


def judge_learning(test_directory: Path) -> CheckVerdict:
    """Return whether the model that was trained through the kernels exceeds the minimum mAP50."""
    path = test_directory / "metrics.json"
    if not path.exists():
        return CheckVerdict(None, "There is no test score, because `fit` or `test` did not finish.")
    metrics = json.loads(path.read_bytes())
    score = metrics["map50"] or 0
    minimum = MIN_SYNTHETIC_MAP50 if metrics["synthetic"] else MIN_REAL_MAP50
    images = f"{metrics['images']} {'synthetic scenes' if metrics['synthetic'] else 'images'}"
    return CheckVerdict(
        score > minimum, f"Test mAP50 is {score:.3f} on {images}. This short run must exceed {minimum}."
    )


def read_tables(step_directory: Path) -> dict[str, list[list[str]]]:
    """Return the tables that a step has saved, by title. Each starts with its header."""
    paths = sorted(step_directory.glob("*.tables.json"))
    return {title: cells for path in paths for title, cells in json.loads(path.read_bytes()).items()}


def judge_target(target: SpeedTarget, work_directory: Path) -> CheckVerdict:
    """Compare the measured ratio with `target.minimum`."""
    for title, (header, *rows) in read_tables(work_directory / target.step).items():
        for row in (dict(zip(header, cells, strict=True)) for cells in rows):
            if target.table in title and target.row.items() <= row.items():
                ratio = row[target.column]
                is_met = float(ratio.replace(",", "")) >= target.minimum
                return CheckVerdict(is_met, f"{target.title}: {ratio} (target {target.minimum:g}).")
    return CheckVerdict(None, f"{target.title}: not measured.")


def list_verdicts(step_names: set[str], work_directory: Path) -> list[CheckVerdict]:
    """Return the verdicts of the steps that have run."""
    accuracy_verdicts = [judge_learning(work_directory / "test")] if "test" in step_names else []
    return accuracy_verdicts + [judge_target(target, work_directory) for target in TARGETS if target.step in step_names]
