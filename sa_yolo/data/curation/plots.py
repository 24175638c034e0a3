"""The plots of `sa-yolo check --out`."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import ImageDraw
from PIL.Image import Image

from sa_yolo.core.instances import Instances, LabelledImage
from sa_yolo.core.letterbox import Letterbox
from sa_yolo.core.polygons import transform_polygons
from sa_yolo.data.curation.audit import collect_boxes
from sa_yolo.data.curation.image_scan import SplitLeak
from sa_yolo.data.detection_dataset import DetectionDataset
from sa_yolo.drawing.boxes import draw_boxes, get_class_color
from sa_yolo.drawing.plotting import open_figure, save_image_grid
from sa_yolo.io.images import decode_image

PLOT_FILES = ("box_sizes.png", "correlogram.png", "samples.png", "leaks.png")
_MAX_POINTS = 20_000
_MAX_LEGEND_CLASSES = 20
_SAMPLE_COUNT = 16
_SAMPLE_SIZE = 480
_BIN_COUNT = 40


def write_dataset_plots(directory: Path, dataset: DetectionDataset, leaks: Sequence[SplitLeak]) -> None:
    """Write `PLOT_FILES` to `directory`. The last is written only if there are `leaks`."""
    sizes_file, correlogram_file, samples_file, leaks_file = (directory / name for name in PLOT_FILES)
    labels, boxes, image_sizes = collect_boxes(dataset)
    centres = (boxes[:, :2] + boxes[:, 2:]) / 2 / image_sizes
    sides = (boxes[:, 2:] - boxes[:, :2]) / image_sizes
    _plot_sizes(sizes_file, sides, labels, dataset.class_names)
    _plot_correlogram(correlogram_file, np.hstack([centres, sides]))
    images = dataset.images
    _plot_images(samples_file, dataset, [images[index] for index in _select_evenly(len(images), _SAMPLE_COUNT)])
    if leaks:
        pairs = [leaks[index] for index in _select_evenly(len(leaks), _SAMPLE_COUNT // 2)]
        _plot_images(leaks_file, dataset, [image for leak in pairs for image in (leak.image, leak.duplicate)])


def _select_evenly(total: int, count: int) -> np.ndarray:
    """Return at most `count` evenly spaced indices below `total`."""
    return np.linspace(0, total - 1, min(total, count)).astype(int)


def _plot_sizes(path: Path, sides: np.ndarray, labels: np.ndarray, names: list[str]) -> None:
    plotted_indices = _select_evenly(len(labels), _MAX_POINTS)
    present_labels = np.unique(labels)
    with open_figure(path, (8, 6), names) as figure:
        axes = figure.subplots()
        scatters = []
        for label in present_labels:
            widths, heights = sides[plotted_indices[labels[plotted_indices] == label]].T
            scatters.append(axes.scatter(widths, heights, 9, alpha=0.6, lw=0, color=get_class_color(label)))
        axes.set(title="Box sizes", xlim=(0, 1), ylim=(0, 1))
        axes.set(xlabel="width / image's width", ylabel="height / image's height")
        axes.grid(alpha=0.3)
        if 0 < len(present_labels) <= _MAX_LEGEND_CLASSES:
            texts = [f"{names[label]} ({(labels == label).sum()})" for label in present_labels]
            figure.legend(scatters, texts, loc="outside right upper", markerscale=2.5)


def _plot_correlogram(path: Path, columns: np.ndarray) -> None:
    titles = ("centre x", "centre y", "width", "height")
    with open_figure(path, (8, 8)) as figure:
        figure.suptitle("Boxes, in fractions of their images")
        for (row, column), axes in np.ndenumerate(figure.subplots(4, 4)):
            if column > row:
                axes.remove()
                continue
            xs, ys = columns[:, column], columns[:, row]
            if column == row:
                axes.hist(xs, _BIN_COUNT, range=(0, 1))
                axes.set_yticks([])
            elif len(columns):
                axes.hist2d(xs, ys, _BIN_COUNT, range=[(0, 1), (0, 1)], cmin=1, norm="log", cmap="viridis_r")
            axes.set_xlim(0, 1)
            if row == len(titles) - 1:
                axes.set_xlabel(titles[column])
            if column == 0 and row > 0:
                axes.set_ylabel(titles[row])


def _plot_images(path: Path, dataset: DetectionDataset, images: list[LabelledImage]) -> None:
    save_image_grid(
        path,
        [(dataset.get_image_name(image), draw_preview(image, dataset.class_names)) for image in images],
        column_count=4,
    )


def draw_preview(image: LabelledImage, class_names: Sequence[str], detections: Instances | None = None) -> Image:
    """Return a downscaled copy of `image`, annotated with `detections` or else with its ground truth."""
    letterbox = Letterbox(image.width, image.height, _SAMPLE_SIZE)
    pixels = letterbox.resize(decode_image(image.path, _SAMPLE_SIZE))
    instances = image.instances.select(~image.instances.ignored) if detections is None else detections
    polygons = [rings and transform_polygons(rings, letterbox.scale_factors[:2]) for rings in instances.polygons]
    boxes = instances.boxes * letterbox.scale_factors
    if detections is not None:
        return draw_boxes(pixels, boxes, instances.labels, class_names, detections.scores, polygons)

    annotated_image = draw_boxes(pixels, boxes, instances.labels, class_names, polygons=polygons)
    canvas = ImageDraw.Draw(annotated_image)
    for box in image.instances.boxes[image.instances.ignored]:
        canvas.rectangle((box * letterbox.scale_factors).tolist(), outline="grey", width=2)
    return annotated_image
