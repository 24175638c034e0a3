"""A study's plots, each as PNG and PDF."""

import csv
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from sa_yolo.drawing.plotting import open_figure
from sa_yolo.studies.columns import get_column, get_column_group
from sa_yolo.studies.directory import StudyRun
from sa_yolo.studies.results import CONFIDENCE_LEVEL, StudyResults
from sa_yolo.training.recorder import HISTORY_FILE

# The Okabe-Ito palette, which is colour-blind safe.
_COLOURS = ("#000000", "#E69F00", "#56B4E9", "#009E73", "#0072B2", "#D55E00", "#CC79A7", "#999999")
_CURVES = {"train/loss": "Training loss", "val/loss": "Validation loss", "val/map50": "Validation mAP50"}
_MAX_COLUMNS = 3
_MAX_PANELS = 18


def write_study_plots(directory: Path, results: StudyResults) -> None:
    keys = [key for key in results.keys if not get_column_group(key) or key.endswith("/map50")][:_MAX_PANELS]
    _plot_means(directory / "means.png", results, keys)
    paired = [key for key in keys if get_column(key).is_paired]
    if len(results.study.variants) > 1 and paired:
        _plot_differences(directory / "differences.png", results, paired)
    if results.study.trains:
        _plot_curves(directory / "curves.png", results)


def _get_colour(index: int) -> str:
    return _COLOURS[index % len(_COLOURS)]


@contextmanager
def _create_panels(path: Path, keys: list[str], variants: list[str], title: str) -> Iterator[list[tuple[str, Any]]]:
    """Yield a panel for each key, with a row for each variant."""
    column_count = 2 if len(keys) == 4 else min(len(keys), _MAX_COLUMNS)
    row_count = math.ceil(len(keys) / column_count)
    size = (1.5 + 2.4 * column_count, 0.4 + row_count * (0.7 + 0.25 * len(variants)))
    with open_figure(path, size, [*variants, *keys], for_print=True) as figure:
        grid = figure.subplots(row_count, column_count, sharey=True, squeeze=False).flatten()
        for axes in grid[len(keys) :]:
            axes.remove()
        grid[0].set_yticks(range(len(variants)), variants)
        grid[0].set_ylim(len(variants) - 0.5, -0.5)
        for key, axes in zip(keys, grid, strict=False):
            axes.set_xlabel(", ".join(filter(None, [get_column(key).title, get_column_group(key).partition(" ")[2]])))
            axes.grid(axis="x", alpha=0.3)
            axes.locator_params(axis="x", nbins=5)
        figure.suptitle(title, fontsize="medium")
        yield list(zip(keys, grid, strict=False))


def _plot_means(path: Path, results: StudyResults, keys: list[str]) -> None:
    variants = list(results.study.variants)
    with _create_panels(path, keys, variants, "Mean ± standard deviation; small dots are single runs") as panels:
        for key, axes in panels:
            factor = get_column(key).display_factor
            for row, variant in enumerate(variants):
                values = np.array(list(results.get_values_by_seed(variant, key).values()))
                summary = results.summarise_variant(variant, key)
                axes.plot(
                    values * factor, np.full(len(values), row + 0.25), ".", color=_get_colour(row), alpha=0.5, ms=4
                )
                axes.errorbar(
                    summary.mean * factor, row, None, summary.std * factor, "o", color=_get_colour(row), capsize=3
                )


def _plot_differences(path: Path, results: StudyResults, keys: list[str]) -> None:
    study = results.study
    others = [variant for variant in study.variants if variant != study.baseline]
    title = (
        f"Paired difference from {study.baseline}, with its {CONFIDENCE_LEVEL:.0%} interval; "
        "filled where that excludes 0"
    )
    with _create_panels(path, keys, others, title) as panels:
        for key, axes in panels:
            axes.axvline(0, color="black", linewidth=0.8)
            for row, variant in enumerate(others):
                summary = results.summarise_variant(variant, key)
                colour = _get_colour(list(study.variants).index(variant))
                difference, _, high = np.array(summary[2:]) * get_column(key).display_factor
                face = colour if summary.is_significant else "white"
                axes.errorbar(
                    difference, row, None, high - difference, "o", color=colour, markerfacecolor=face, capsize=3
                )


def _plot_curves(path: Path, results: StudyResults) -> None:
    variants = list(results.study.variants)
    with open_figure(path, (9, 3.4), variants, for_print=True) as figure:
        panels = figure.subplots(1, len(_CURVES))
        lines = {}
        for index, variant in enumerate(variants):
            histories = [_read_history(run) for run in results.list_runs(variant)]
            for axes, column in zip(panels, _CURVES, strict=True):
                by_epoch: dict[int, list[float]] = {}
                for row in (row for history in histories for row in history if row.get(column)):
                    by_epoch.setdefault(int(row["epoch"]), []).append(float(row[column]))
                if by_epoch:
                    mean, low, high = np.array(
                        [(np.mean(values), min(values), max(values)) for values in by_epoch.values()]
                    ).T
                    style = {"color": _get_colour(index), "marker": "." if len(mean) < 10 else "", "linewidth": 1.2}
                    (lines[variant],) = axes.plot(list(by_epoch), mean, **style)
                    axes.fill_between(list(by_epoch), low, high, color=_get_colour(index), alpha=0.15, linewidth=0)
        for axes, title in zip(panels, _CURVES.values(), strict=True):
            axes.set(xlabel="Epoch", ylabel=title)
            axes.xaxis.get_major_locator().set_params(integer=True, nbins=6)
            axes.grid(alpha=0.3)
        figure.suptitle("Mean and range over seeds. Losses of different kinds do not compare", fontsize="medium")
        figure.legend(lines.values(), lines, loc="outside lower center", ncols=min(5, len(variants)), frameon=False)


def _read_history(run: StudyRun) -> list[dict[str, str]]:
    with (run.folder / HISTORY_FILE).open(newline="") as file:
        return list(csv.DictReader(file))
