"""The images and datasets that the benchmarks run on."""

import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

import cv2
import numpy as np

from sa_yolo.core.instances import Instances
from sa_yolo.data.detection_dataset import DetectionDataset
from sa_yolo.data.synthetic import draw_scene
from sa_yolo.io import yolo_writer

CLASSES = ["a", "b", "c"]
IMAGE_SIZE = (640, 360)
_RANDOM_BOXES = 4  # per image


def generate_synthetic_images(width: int, height: int, count: int) -> Iterator[np.ndarray]:
    """Yield a slow pan over a synthetic scene, with noise so that its JPEGs are as large as a camera's."""
    random = np.random.default_rng(0)
    noise = random.integers(12, size=(height, width, 1), dtype=np.uint8)
    scene, _ = draw_scene("cluttered", random)
    scene = cv2.resize(scene, (width, height)).clip(0, 243) + noise
    return (np.roll(scene, 4 * index, axis=1) for index in range(count))


def write_images(directory: Path, frames: Iterable[np.ndarray], quality: int = 95) -> None:
    """Write RGB images as 0.jpg, 1.jpg and so on, into a new directory."""
    directory.mkdir(parents=True)
    for index, frame in enumerate(frames):
        _, encoded = cv2.imencode(".jpg", cv2.cvtColor(frame, cv2.COLOR_RGB2BGR), (cv2.IMWRITE_JPEG_QUALITY, quality))
        (directory / f"{index}.jpg").write_bytes(encoded)


def write_yolo_labels(path: Path, labels: np.ndarray, yolo_boxes: np.ndarray) -> None:
    """Write one image's label file. `yolo_boxes` (N, 4) are centres and sizes, normalized by the image size."""
    path.parent.mkdir(parents=True, exist_ok=True)
    yolo_writer.write_yolo_labels(path, labels, yolo_boxes, decimals=7)


def write_yolo_boxes(path: Path, instances: Instances, width: int, height: int) -> None:
    """Write one image's label file, from boxes in pixels."""
    yolo_boxes = yolo_writer.convert_to_yolo_boxes(instances.boxes.astype(np.float64), width, height)
    write_yolo_labels(path, instances.labels, yolo_boxes)


def write_data_yaml(directory: Path, splits: Iterable[str], class_names: list[str]) -> None:
    """Write the data.yaml of a dataset whose images are in images/SPLIT."""
    yolo_writer.write_data_yaml(directory, {split: f"images/{split}" for split in splits}, class_names)


def write_random_labels(directory: Path, count: int, random: np.random.Generator) -> None:
    """Write random labels for the images of `write_images`. They are suitable only for timing."""
    for index in range(count):
        labels = random.integers(len(CLASSES), size=_RANDOM_BOXES)
        centres = random.uniform(0.3, 0.7, (_RANDOM_BOXES, 2))
        sizes = random.uniform(0.05, 0.5, (_RANDOM_BOXES, 2))
        write_yolo_labels(directory / f"{index}.txt", labels, np.hstack([centres, sizes]))


def write_random_dataset(directory: Path, counts: dict[str, int]) -> None:
    """Write a YOLO dataset of synthetic scenes with random labels. `counts` has each split's image count."""
    random = np.random.default_rng(0)
    for split, count in counts.items():
        scenes = (cv2.resize(draw_scene("cluttered", random)[0], IMAGE_SIZE) for _ in range(count))
        write_images(directory / "images" / split, scenes)
        write_random_labels(directory / "labels" / split, count, random)
    write_data_yaml(directory, counts, CLASSES)


def copy_as_yolo(
    dataset: DetectionDataset, directory: Path, images_per_split: int | None = None, with_polygons: bool = False
) -> None:
    """Copy a dataset in YOLO format, so that sa_yolo and the baseline read the same boxes. Files are named by index.

    With `with_polygons`, the labels are YOLO-seg.
    """
    write_labels = yolo_writer.write_yolo_polygons if with_polygons else write_yolo_boxes
    for split, images in dataset.splits.items():
        for kind in ("images", "labels"):
            (directory / kind / split).mkdir(parents=True, exist_ok=True)
        for index, image in enumerate(images[:images_per_split]):
            shutil.copyfile(image.path, directory / "images" / split / f"{index}{image.path.suffix}")
            write_labels(directory / "labels" / split / f"{index}.txt", image.instances, image.width, image.height)
    write_data_yaml(directory, [split for split, images in dataset.splits.items() if images], dataset.class_names)
