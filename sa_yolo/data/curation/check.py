"""`sa_yolo.check`: validate a dataset and report its contents before training."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sa_yolo.core.errors import UserError
from sa_yolo.core.instances import LabelledImage
from sa_yolo.core.polygons import serialize_polygons
from sa_yolo.data.curation import audit, plots
from sa_yolo.data.curation.image_scan import SplitLeak, scan_images
from sa_yolo.data.curation.overlap_leakage import find_overlap_leaks
from sa_yolo.data.detection_dataset import DatasetProblem, DetectionDataset, LabelFormat
from sa_yolo.data.formats import DatasetPath, read_dataset
from sa_yolo.io import files

DEFAULT_IMAGE_SIZE = 640


@dataclass(frozen=True, repr=False)
class CheckResult:
    """The result of `check`.

    Args:
        labelled: The dataset as training would read it.
        problems: Each repair, omission and case of data leakage, followed by each warning under the path ".".
        warnings: Conditions that would degrade training, although no single file is invalid.
        box_sizes: For each class that has boxes, their size statistics at `image_size`.
        image_size: The training size that was assumed.
        out: The directory of the plots, if any were requested.
    """

    labelled: DetectionDataset
    problems: list[DatasetProblem]
    warnings: list[str]
    box_sizes: dict[str, audit.BoxSizeStatistics]
    image_size: int
    out: Path | None

    @property
    def format(self) -> LabelFormat:
        return self.labelled.format

    @property
    def classes(self) -> list[str]:
        return self.labelled.class_names

    @property
    def images(self) -> list[dict[str, Any]]:
        """Each image's path, split, size and boxes, with any polygons."""
        return [
            self._describe_image(image, split) for split, images in self.labelled.splits.items() for image in images
        ]

    def as_json(self) -> dict[str, Any]:
        """Return the object that `sa-yolo check --json` prints."""
        problems = [problem._asdict() for problem in self.problems]
        return {"format": self.format, "classes": self.classes, "images": self.images, "problems": problems}

    def __repr__(self) -> str:
        return f"CheckResult({len(self.labelled.images)} images, classes {self.classes}, {len(self.problems)} problems)"

    def _describe_image(self, image: LabelledImage, split: str) -> dict[str, Any]:
        instances = image.instances
        objects = instances.select(~instances.ignored)
        entry: dict[str, Any] = {
            "path": self.labelled.get_image_name(image),
            "split": split,
            "width": image.width,
            "height": image.height,
            "boxes": objects.to_json_entries(self.classes),
        }
        for box, rings, has_mask in zip(entry["boxes"], objects.polygons, objects.has_masks, strict=True):
            if has_mask:
                box["polygons"] = serialize_polygons(rings)
        if instances.ignored.any():
            entry["ignored"] = instances.select(instances.ignored).to_json_entries(self.classes)
        if image.unlabelled_classes:
            entry["unlabelled_classes"] = [self.classes[label] for label in image.unlabelled_classes]
        return entry


def check(
    path: DatasetPath | Sequence[DatasetPath],
    *,
    format: LabelFormat | None = None,
    rename: Mapping[str, str] | None = None,
    image_size: int = DEFAULT_IMAGE_SIZE,
    quick: bool = False,
    out: str | os.PathLike[str] | None = None,
) -> CheckResult:
    """Read a dataset as training would, and report on it. This needs no torch, and never writes to the dataset.

    Args:
        path: The dataset's directory, zip file, data.yaml or single label file. Several are joined by class name.
        format: The format to read if the directory contains more than one.
        rename: New class names. Classes with the same new name merge, and an empty name drops its class.
        image_size: The training size at which boxes are measured.
        quick: Whether to skip decoding, and with it the near-duplicate search.
        out: A directory for plots of the box sizes, labelled samples and data leakage.

    Returns:
        The dataset's images, classes, problems and warnings.

    Raises:
        UserError: If the dataset is unreadable or ambiguous.

    Example:
        >>> for problem in sa_yolo.check("photos/").problems:  # doctest: +SKIP
        ...     print(problem)
        b.xml: object 2: box clipped to the image
    """
    if image_size < 1:
        raise UserError(f"image_size is {image_size}. Give a positive training size in pixels, such as 640.")
    dataset = read_dataset(path, format, rename)
    directory = None if out is None else Path(out)
    files.check_output_directory(directory, plots.PLOT_FILES, dataset.roots)  # fail before the slow scan

    leaks: list[SplitLeak] = []
    leak_problems: list[DatasetProblem] = []
    leak_warnings: list[str | None] = []
    if not quick:
        scan = scan_images(dataset)
        dataset = scan.dataset
        leaks = scan.find_leaks() + find_overlap_leaks(scan, "val") + find_overlap_leaks(scan, "test")
        leak_problems = [scan.describe_leak(leak) for leak in leaks]
        leak_warnings = [scan.format_leak_warning(leaks, split) for split in ("val", "test")]
    if directory is not None:
        with files.lock_output_directory(directory, "check", plots.PLOT_FILES, dataset.roots):
            plots.write_dataset_plots(directory, dataset, leaks)

    warnings = audit.list_dataset_warnings(dataset, image_size) + [warning for warning in leak_warnings if warning]
    problems = dataset.problems + leak_problems + [DatasetProblem(".", warning) for warning in warnings]
    return CheckResult(dataset, problems, warnings, audit.measure_box_sizes(dataset, image_size), image_size, directory)
