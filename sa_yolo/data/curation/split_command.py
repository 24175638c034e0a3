"""`sa_yolo.split`: read a dataset, split it, and save the image lists."""

import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from sa_yolo.core.errors import UserError
from sa_yolo.data import split_files
from sa_yolo.data.curation.image_scan import scan_images
from sa_yolo.data.curation.split_assignment import split_dataset
from sa_yolo.data.curation.tags import FROM_DIRECTORIES
from sa_yolo.data.detection_dataset import DetectionDataset, LabelFormat
from sa_yolo.data.formats import DatasetPath, read_dataset
from sa_yolo.io import files


class DatasetSplitResult(NamedTuple):
    """The result of `split`."""

    folder: Path  # usable as a dataset path
    labelled: DetectionDataset  # in its new splits
    scenarios: dict[Path, str]  # the tag that each image was stratified by
    messages: list[str]


def split(
    path: DatasetPath | Sequence[DatasetPath],
    *,
    out: str | os.PathLike[str] | None = None,
    ratios: Sequence[float] = (8, 1, 1),
    seed: int = 0,
    scenarios: str = FROM_DIRECTORIES,
    groups: str | None = None,
    sequences: bool = True,
    format: LabelFormat | None = None,
    rename: Mapping[str, str] | None = None,
) -> DatasetSplitResult:
    """Pool a dataset's images, split them without data leakage, and write lists. The dataset is never modified.

    Args:
        path: The dataset's directory, zip file, data.yaml or single label file. Several are joined by class name.
        out: The output directory for the lists; by default a new one under runs/.
        ratios: The ratios of train, val and test. With two values there is no test split.
        seed: The random seed.
        scenarios: The tags to stratify by: `folders`, FILE.csv or FILE.csv:COLUMN.
        groups: The tags that must stay in one split, such as sites, from the same kinds of source.
        sequences: Whether bursts, video frames and images from one location stay together, as near-duplicates do.
        format: The format to read if the directory contains more than one.
        rename: New class names, which stratification uses. The lists do not store them.

    Returns:
        The output directory, the dataset in its new splits, and messages for the user.

    Example:
        >>> lists = split("photos/", ratios=(7, 1, 2), out="lists/")  # doctest: +SKIP
        >>> run = sa_yolo.fit(lists.folder)  # doctest: +SKIP
    """
    if len(ratios) not in (2, 3) or min(ratios) < 0 or min(ratios[:2]) == 0 or not math.isfinite(sum(ratios)):
        raise UserError(
            "--ratios requires two or three finite values with train > 0, val > 0 and test >= 0, such as 8:1:1, "
            f"got {tuple(ratios)}."
        )
    if seed < 0:
        raise UserError(f"--seed must be 0 or more, got {seed}.")
    dataset = read_dataset(path, format, rename)
    out = None if out is None else Path(out)
    files.check_output_directory(out, split_files.SPLIT_FILES, dataset.roots)

    padded_ratios = (*ratios, 0)[:3]
    result = split_dataset(scan_images(dataset), padded_ratios, seed, scenarios, groups, sequences)
    with files.lock_output_directory(out, "split", split_files.SPLIT_FILES, dataset.roots) as directory:
        split_files.save_split(directory, result.dataset, seed)
    return DatasetSplitResult(directory, result.dataset, result.scenarios, [result.summary, *result.warnings])
