"""Save and load a split: image lists and a manifest of their source datasets. No image or label is copied."""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, get_args

from sa_yolo.core.errors import UserError
from sa_yolo.core.instances import LabelledImage
from sa_yolo.data.detection_dataset import SPLITS, DatasetProblem, DetectionDataset, LabelFormat
from sa_yolo.io.directory import normalize_case
from sa_yolo.io.files import create_output_directory, write_json, write_text

FORMAT_VERSION = 2
MANIFEST_FILE = "sa_yolo_split.json"
SPLIT_FILES = (MANIFEST_FILE, *(f"{split}.txt" for split in SPLITS))


@dataclass(frozen=True)
class SavedSplit:
    """The contents of a split directory, as read by `load_split`."""

    directory: Path
    source: list[Path]  # the dataset, or each part of a concatenated dataset
    formats: list[LabelFormat]  # one per source
    image_names: dict[str, list[str]]  # the image names of each split

    def apply_to_dataset(self, dataset: DetectionDataset) -> DetectionDataset:
        """Return `dataset` with these splits. Images only in the dataset, or only in the lists, become problems."""
        images_by_name = {dataset.get_image_name(image): image for image in dataset.images}
        images_by_folded_name = {normalize_case(name): image for name, image in images_by_name.items()}
        problems = list(dataset.problems)
        splits: dict[str, list[LabelledImage]] = {split: [] for split in SPLITS}
        for split, names in self.image_names.items():
            for name in dict.fromkeys(names):
                image = images_by_name.get(name) or images_by_folded_name.get(normalize_case(name))
                if image:
                    splits[split].append(image)
                else:
                    problems.append(DatasetProblem(name, f"in {split}.txt, but not in the dataset"))

        listed_paths = {image.path for split_images in splits.values() for image in split_images}
        if not listed_paths:
            raise UserError(
                f"None of the images that {self.directory} lists is in {dataset.display_name}. Split it again."
            )
        unlisted_names = [name for name, image in images_by_name.items() if image.path not in listed_paths]
        problems += [DatasetProblem(name, f"left out: it is in no list of {self.directory}") for name in unlisted_names]
        # The lists override the original splits of every part.
        parts = tuple(part._replace(has_val_split=bool(splits["val"])) for part in dataset.parts)
        return replace(dataset, splits=splits, problems=problems, parts=parts)


def is_split_directory(path: Path) -> bool:
    """Return whether `path` is a directory that `save_split` wrote."""
    return (path / MANIFEST_FILE).is_file()


def save_split(directory: Path, dataset: DetectionDataset, seed: int) -> None:
    """Write the dataset's splits as image lists, which `read_dataset(directory)` restores."""
    create_output_directory(directory)
    for split, images in dataset.splits.items():
        write_text(directory / f"{split}.txt", "".join(f"{dataset.get_image_name(image)}\n" for image in images))
    entries = [
        {"source": _list_source_paths(part.origin, directory), "format": part.format}
        for part in dataset.parts or (dataset,)
    ]
    write_json(directory / MANIFEST_FILE, {"format_version": FORMAT_VERSION, "sets": entries, "seed": seed}, indent=2)


def load_split(directory: Path, source: Sequence[Path] | None = None) -> SavedSplit:
    """Read a split directory.

    Args:
        directory: A directory that `save_split` wrote.
        source: The current paths of the source datasets. Defaults to the paths in the manifest.
    """
    damaged_error = UserError(f"{directory / MANIFEST_FILE} is damaged. Run `sa-yolo split` again.")
    try:
        manifest = json.loads((directory / MANIFEST_FILE).read_text("utf-8-sig"))
        version = int(manifest["format_version"])
        if version > FORMAT_VERSION:
            raise UserError(f"{directory} has format version {version}, from a later sa_yolo. Upgrade.")
        entries = manifest["sets"] if version > 1 else [manifest]  # version 1 stored one dataset at the top level
        formats = [entry["format"] for entry in entries]
        candidate_paths = [_resolve_source_paths(entry["source"], directory) for entry in entries]
    except UserError:
        raise
    except (ValueError, LookupError, TypeError):
        raise damaged_error from None
    if not formats or any(format not in get_args(LabelFormat) for format in formats):
        raise damaged_error

    if source is None:
        source = [_find_existing_path(paths, directory) for paths in candidate_paths]
    return SavedSplit(
        directory, list(source), formats, {split: _read_image_names(directory / f"{split}.txt") for split in SPLITS}
    )


def _list_source_paths(origin: Path, directory: Path) -> list[str]:
    """Return the absolute path of `origin`, and its path relative to `directory`."""
    source_paths = [str(origin)]
    with suppress(ValueError):  # on another drive
        source_paths.append(Path(os.path.relpath(origin, directory)).as_posix())
    return source_paths


def _resolve_source_paths(source_paths: Any, directory: Path) -> list[Path]:
    """Put the relative path first, so that a split copied together with its dataset refers to the copy."""
    source_paths = (
        [source_paths] if isinstance(source_paths, str) else source_paths
    )  # a user may have edited it to a string
    return [Path(os.path.abspath(directory / source_path)) for source_path in reversed(source_paths)]


def _find_existing_path(paths: list[Path], directory: Path) -> Path:
    for path in paths:
        if path.exists():
            return path
    previous_location = f" from {paths[-1]}" if paths else ""
    raise UserError(
        f"The source dataset of {directory} has moved{previous_location}. "
        f"Put its new path under `source` in {MANIFEST_FILE}."
    )


def _read_image_names(path: Path) -> list[str]:
    if not path.is_file():
        raise UserError(
            f"{path} is missing. Restore it, empty if that split has no images, or split the dataset again."
        )
    lines = path.read_text("utf-8-sig", "surrogateescape").split("\n")
    return [line.replace("\\", "/") for line in lines if line.strip()]
