"""Side-by-side comparisons of the variants on the same images: detections, heat maps and feature maps."""

import math
from pathlib import Path

import numpy as np
from PIL.Image import Image

from sa_yolo.core.boxes import drop_duplicates
from sa_yolo.core.instances import LabelledImage
from sa_yolo.core.metadata import to_threshold_array
from sa_yolo.data.curation.plots import draw_preview
from sa_yolo.data.detection_dataset import DetectionDataset
from sa_yolo.drawing.plotting import save_image_grid
from sa_yolo.evaluation.coco_files import read_coco_detections
from sa_yolo.evaluation.scores import get_class_thresholds, read_metrics
from sa_yolo.explain import Explainer
from sa_yolo.studies.cost import get_run_device
from sa_yolo.studies.directory import StudyRun
from sa_yolo.studies.results import StudyResults
from sa_yolo.training.recorder import BEST_CHECKPOINT

_MIN_IMAGES = 4
_MAX_IMAGES = 8
_CELL_SIDE = 480


def write_image_comparisons(
    directory: Path, results: StudyResults, dataset: DetectionDataset, scenarios: list[str]
) -> None:
    """Draw each variant's first seed, on images that are selected without regard to any metric."""
    study = results.study
    seed = results.runs[0][0].seed
    runs = [run for run, _ in results.runs if run.seed == seed]
    detections_by_variant = {run.variant: read_coco_detections(run.folder) for run in runs}
    tagged = zip(dataset.images, scenarios, strict=True)
    selected = _select_images(
        [
            (image, tag)
            for image, tag in tagged
            if dataset.get_image_name(image) in detections_by_variant[runs[0].variant]
        ]
    )
    ground_truth_cells = [
        (f"Labels: {tag or image.path.name}", draw_preview(image, dataset.class_names)) for image, tag in selected
    ]

    def draw_detections(run: StudyRun) -> list[tuple[str, Image]]:
        run_detections = [detections_by_variant[run.variant][dataset.get_image_name(image)] for image, _ in selected]
        thresholds = to_threshold_array(get_class_thresholds(read_metrics(run.folder)))
        kept = [
            drop_duplicates(detections.select(detections.scores >= thresholds[detections.labels]))
            for detections in run_detections
        ]
        return [
            (run.variant, draw_preview(image, dataset.class_names, detections))
            for (image, _), detections in zip(selected, kept, strict=True)
        ]

    def draw_heat_maps(run: StudyRun) -> list[tuple[str, Image]]:
        explainer = Explainer(run.folder / BEST_CHECKPOINT, str(get_run_device(run)))
        explanations = [explainer.explain(image.path) for image, _ in selected]
        return [
            (f"{run.variant} (nothing found)" if explanation.is_guess else run.variant, explanation.draw(_CELL_SIDE))
            for explanation in explanations
        ]

    for name, draw_row in {"detections": draw_detections, "heat_maps": draw_heat_maps}.items():
        if name in study.pictures:
            save_image_grid(
                directory / f"{name}.png",
                ground_truth_cells + [cell for run in runs for cell in draw_row(run)],
                len(selected),
            )
    if "features" in study.pictures:
        explainer = Explainer(runs[-1].folder / BEST_CHECKPOINT, str(get_run_device(runs[-1])))
        rows = [
            [ground_truth_cell, *explainer.feature_maps(image.path, _CELL_SIDE)]
            for ground_truth_cell, (image, _) in zip(ground_truth_cells, selected, strict=True)
        ]
        save_image_grid(directory / "features.png", [cell for row in rows for cell in row], len(rows[0]))


def _select_images(tagged_images: list[tuple[LabelledImage, str]]) -> list[tuple[LabelledImage, str]]:
    """Return evenly spaced images from each scenario, preferring those with a box."""
    usable = [pair for pair in tagged_images if len(pair[0].instances)] or tagged_images
    tags = sorted({tag for _, tag in usable})[:_MAX_IMAGES]
    count = math.ceil(_MIN_IMAGES / len(tags))
    selected = []
    for tag in tags:
        members = [pair for pair in usable if pair[1] == tag]
        selected += [members[index] for index in np.unique((2 * np.arange(count) + 1) * len(members) // (2 * count))]
    return selected
