"""Plots of a training run and of an evaluation."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL.Image import Image

from sa_yolo.core.instances import Instances, LabelledImage
from sa_yolo.data.curation.plots import draw_preview
from sa_yolo.drawing.boxes import get_class_color
from sa_yolo.drawing.plotting import open_figure, save_image_grid
from sa_yolo.evaluation.metrics import RECALL_THRESHOLDS, Evaluation

_SAMPLE_COUNT = 8
_MAX_MARKED_EPOCHS = 30
_MAX_NAMED_CLASSES = 20
_MAX_NUMBERED_CLASSES = 40
_PANELS = {
    "Box loss": ("train/box_loss", "val/box_loss"),
    "Class loss": ("train/cls_loss", "val/cls_loss"),
    "Total loss": ("train/loss", "val/loss"),
    "Val mAP": ("val/map50", "val/map50_95"),
    "Val precision and recall": ("val/precision", "val/recall"),
    "Learning rate": ("learning_rate",),
}


def plot_history(path: Path, history: Sequence[dict[str, float]]) -> None:
    with open_figure(path, (12, 6.5)) as figure:
        for axes, (title, columns) in zip(figure.subplots(2, 3).flat, _PANELS.items(), strict=True):
            for column in columns:
                rows = [row for row in history if column in row]
                marker = "." if len(rows) < _MAX_MARKED_EPOCHS else ""
                axes.plot([row["epoch"] for row in rows], [row[column] for row in rows], marker=marker, label=column)
            axes.set(title=title, xlabel="epoch")
            axes.xaxis.get_major_locator().set_params(integer=True)
            axes.grid(alpha=0.3)
            axes.legend()


def plot_precision_recall(path: Path, evaluation: Evaluation, note: str = "") -> None:
    curves = evaluation.precision_curves
    present = np.flatnonzero(~np.isnan(curves[:, 0])).tolist()
    with open_figure(path, (8, 5), evaluation.class_names) as figure:
        axes = figure.subplots()
        lines = []
        names = []
        for label in present:
            (line,) = axes.plot(RECALL_THRESHOLDS, curves[label], color=get_class_color(label))
            if len(present) <= _MAX_NAMED_CLASSES:
                lines.append(line)
                names.append(f"{evaluation.class_names[label]}: {curves[label].mean():.3f}")
        if len(present) > 1:
            lines += axes.plot(RECALL_THRESHOLDS, curves[present].mean(0), color="black", linewidth=2.5)
            names.append(f"mean of the classes: {curves[present].mean():.3f}")

        rows = list(evaluation.metrics["per_class"].values())
        for label in present:
            point = (rows[label]["recall"], rows[label]["precision"])
            axes.plot(*point, "o", color=get_class_color(label), markeredgecolor="black", clip_on=False, zorder=3)
        axes.set_title(
            _append_note("Precision and recall at IoU 0.5. A dot is what predict reports.", note), fontsize=10
        )
        axes.set(xlabel="recall", ylabel="precision", xlim=(0, 1), ylim=(0, 1.02))
        axes.grid(alpha=0.3)
        figure.legend(lines, names, title="AP50", loc="outside right upper")


def plot_confusion_matrix(path: Path, evaluation: Evaluation, note: str = "") -> None:
    names = [*evaluation.class_names, "background"]
    counts = evaluation.compute_confusion_matrix()
    fractions = counts / np.maximum(counts.sum(1, keepdims=True), 1)
    side = min(4.5 + 0.4 * len(names), 20)
    with open_figure(path, (side + 1, side), names) as figure:
        axes = figure.subplots()
        figure.colorbar(axes.imshow(fractions, cmap="Blues", vmin=0, vmax=1), label="fraction of the row", shrink=0.7)
        axes.set_xticks(range(len(names)), names, rotation=30, ha="right")
        axes.set_yticks(range(len(names)), names)
        axes.set(xlabel="detected", ylabel="labelled", title=_append_note("Boxes at each class's threshold", note))
        if len(names) <= _MAX_NUMBERED_CLASSES:
            for row, column in np.argwhere(counts):
                color = "white" if fractions[row, column] > 0.5 else "black"
                axes.text(column, row, counts[row, column], ha="center", va="center", color=color)


def iterate_samples(evaluation: Evaluation) -> Iterator[tuple[LabelledImage, Instances]]:
    """Yield evenly spaced images of the split, each with the boxes that `predict` reports."""
    for index in np.unique(np.linspace(0, len(evaluation.images) - 1, _SAMPLE_COUNT).astype(int)):
        yield evaluation.images[index], evaluation.reported[index]


def plot_samples(path: Path, evaluation: Evaluation, note: str = "") -> None:
    cells = []
    for image, reported in iterate_samples(evaluation):
        name = f"{image.path.parent.name}/{image.path.name}"
        cells.append((f"labelled: {name}", draw_preview(image, evaluation.class_names)))
        cells.append((f"detected: {name}", draw_preview(image, evaluation.class_names, reported)))
    save_grid_with_note(path, cells, 4, note)


def save_grid_with_note(path: Path, cells: Sequence[tuple[str, Image]], columns: int, note: str) -> None:
    """Save an image grid with `note` under every caption, so that a cropped cell still shows it."""
    save_image_grid(path, [(_append_note(caption, note), image) for caption, image in cells], columns)


def _append_note(title: str, note: str) -> str:
    return f"{title}\n{note}" if note else title
