"""The format-independent representation of a detection dataset."""

import os
import posixpath
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from sa_yolo.core.errors import UserError
from sa_yolo.core.instances import LabelledImage

LabelFormat = Literal[
    "yolo",
    "voc",
    "coco",
    "labelme",
    "supervisely",
    "cvat",
    "label-studio",
    "via",
    "dota",
    "masks",
    "review",
    "tensorflow-csv",
    "createml",
    "ndjson",
]
SPLITS = ("train", "val", "test")
_DROPPED_LABEL = -1
_MAX_EXAMPLES = 3
_CAUSE_WORD_COUNT = 5
# A location such as "line 3:", quoted text, a number, or a file name.
_VARIABLE_TEXT = re.compile(r"""^(\w+ \d+[,:] )+|(?<!\w)'[^']*'|"[^"]*"|\S*\d\S*|\S+\.\w{2,4}\b""")


class DatasetProblem(NamedTuple):
    """A warning about something that was repaired or skipped. `path` is relative to the dataset's root."""

    path: str
    message: str

    def __str__(self) -> str:
        return f"{self.path}: {self.message}"

    def prefix_path(self, directory: str) -> "DatasetProblem":
        """Return this problem with `directory` prepended to its path."""
        return self._replace(path=posixpath.normpath(f"{directory}/{self.path}"))


def summarize_problems(problems: Iterable[DatasetProblem]) -> list[str]:
    """Return lines to print: per cause, up to three problems, preceded by a count if there are more.

    A message's cause is its first words, after its file location, names and numbers are removed.
    """
    by_cause: dict[tuple[str, ...], list[DatasetProblem]] = {}
    for problem in problems:
        words = _VARIABLE_TEXT.sub(" ", problem.message[:200]).split()
        by_cause.setdefault(tuple(words[:_CAUSE_WORD_COUNT]), []).append(problem)
    lines: list[str] = []
    for group in by_cause.values():
        if len(group) <= _MAX_EXAMPLES:
            lines += map(str, group)
        else:
            lines.append(f"{len(group)} of one kind (`sa-yolo check --all` lists them), such as:")
            lines += [f"  {problem}" for problem in group[:_MAX_EXAMPLES]]
    return lines


class DatasetPart(NamedTuple):
    """One component of a concatenated dataset."""

    name: str  # the first path component of its images' names
    root: Path
    origin: Path
    format: LabelFormat
    paths: frozenset[Path]  # of its images
    has_val_split: bool

    @property
    def display_path(self) -> Path:
        return _get_display_path(self.root, self.origin)


@dataclass(frozen=True)
class DetectionDataset:
    """Labelled images, grouped into splits. `read_dataset` creates one.

    Args:
        root: The dataset's directory; for a concatenated dataset, that of its first part.
        format: The label format; for a concatenated dataset, that of its first part.
        class_names: The name of each class index.
        splits: The images of each of `SPLITS`. Images that the source assigns to no split are in train.
        problems: What was repaired or skipped.
        origin: The requested path: the root, a file in it, or the zip file that was extracted to it.
        parts: The components of a concatenated dataset. Empty otherwise.
    """

    root: Path
    format: LabelFormat
    class_names: list[str]
    splits: dict[str, list[LabelledImage]]
    problems: list[DatasetProblem]
    origin: Path
    parts: tuple[DatasetPart, ...] = ()

    @property
    def images(self) -> list[LabelledImage]:
        """All unique images, including once each image that is in two splits."""
        by_path = {image.path: image for images in self.splits.values() for image in images}
        return list(by_path.values())

    @property
    def origins(self) -> list[Path]:
        """The paths from which `read_dataset` reproduces this dataset."""
        return [part.origin for part in self.parts] or [self.origin]

    @property
    def roots(self) -> list[Path]:
        """The unique root directories of the parts, or the dataset's only root."""
        return list(dict.fromkeys(part.root for part in self.parts)) or [self.root]

    @property
    def display_path(self) -> Path:
        return _get_display_path(self.root, self.origin)

    @property
    def display_name(self) -> str:
        """The dataset's name in messages."""
        return " + ".join(dict.fromkeys(str(part.display_path) for part in self.parts or (self,)))

    def get_image_name(self, image: LabelledImage) -> str:
        """Return the image's path relative to its root, prefixed with its part's name in a concatenated dataset."""
        for part in self.parts:
            if image.path in part.paths:
                return f"{part.name}/{_make_relative(image.path, part.root)}"
        return _make_relative(image.path, self.root)

    def remap_classes(self, class_names: list[str]) -> "DetectionDataset":
        """Return the dataset with its labels remapped, by name, to a trained model's `class_names`.

        Raises:
            UserError: A non-ignored instance has a class that is not in `class_names`.
        """
        if class_names == self.class_names:
            return self
        used_labels = {
            label for image in self.images for label in image.instances.labels[~image.instances.ignored].tolist()
        }
        unknown_names = [
            name for label, name in enumerate(self.class_names) if label in used_labels and name not in class_names
        ]
        if unknown_names:
            raise UserError(
                f"The checkpoint does not match {self.display_name}: its classes are {class_names}, "
                "and the dataset also "
                f"has {unknown_names}. Rename or drop those with --data.rename OLD=NEW, or train a new model."
            )
        return self._remap_labels(self.class_names, class_names)

    def rename_classes(self, new_names: Mapping[str, str]) -> "DetectionDataset":
        """Return the dataset with all of `new_names` (old name to new name) applied simultaneously.

        Classes with the same new name are merged, and an empty name drops its class. Unknown old names are skipped.
        """
        target_names = [new_names.get(name, name) for name in self.class_names]
        if target_names == self.class_names:
            return self
        class_names = [name for name in dict.fromkeys(target_names) if name]
        return self._remap_labels(target_names, class_names)

    def map_images(self, transform: Callable[[LabelledImage], LabelledImage]) -> "DetectionDataset":
        """Return the dataset with each image replaced by `transform(image)`."""
        transformed = {image.path: transform(image) for image in self.images}
        splits = {split: [transformed[image.path] for image in images] for split, images in self.splits.items()}
        return replace(self, splits=splits)

    def _remap_labels(self, target_names: list[str], class_names: list[str]) -> "DetectionDataset":
        """`target_names` has the new name of each current class. A name not in `class_names` is dropped."""
        index_by_name = {name: index for index, name in enumerate(class_names)}
        label_map = np.array([index_by_name.get(name, _DROPPED_LABEL) for name in target_names], np.int64)
        has_merged = len(set(target_names)) < len(target_names)
        target_by_name = dict(zip(self.class_names, target_names, strict=True))

        def remap_image(image: LabelledImage) -> LabelledImage:
            instances = replace(image.instances, labels=label_map[image.instances.labels])
            instances = instances.select(instances.labels != _DROPPED_LABEL)
            if has_merged:  # a box that had both source classes is now duplicated
                order = np.argsort(~instances.has_masks, kind="stable")  # keep the copy that has a mask
                _, first_indices = np.unique(instances.to_table()[order], axis=0, return_index=True)
                instances = instances.select(np.sort(order[first_indices]))
            return replace(
                image,
                instances=instances,
                unlabelled_classes=_remap_unlabelled_classes(image, label_map),
                category_ids=_rename_category_ids(image, target_by_name),
            )

        return replace(self.map_images(remap_image), class_names=class_names)


def _get_display_path(root: Path, origin: Path) -> Path:
    """Return the zip file of an extracted dataset, whose root is in the cache, or else the root."""
    return root if origin.is_relative_to(root) else origin


def _remap_unlabelled_classes(image: LabelledImage, label_map: np.ndarray) -> tuple[int, ...]:
    """A merged class counts as labelled if any of its source classes was labelled."""
    if not image.unlabelled_classes:
        return ()
    labelled_classes = np.delete(label_map, list(image.unlabelled_classes))
    return tuple(sorted(set(label_map.tolist()) - set(labelled_classes.tolist()) - {_DROPPED_LABEL}))


def _rename_category_ids(image: LabelledImage, target_by_name: Mapping[str, str]) -> Mapping[str, int | str] | None:
    if image.category_ids is None:
        return None
    return {
        target_by_name.get(name, name): category_id for name, category_id in reversed(list(image.category_ids.items()))
    }


def _make_relative(path: Path, root: Path) -> str:
    text = str(path)
    prefix = os.path.join(root, "")
    if text.startswith(prefix):  # the common case, much faster than relpath
        return text.removeprefix(prefix).replace(os.sep, "/")
    try:
        return os.path.relpath(text, prefix).replace(os.sep, "/")
    except ValueError:  # on another drive
        return path.as_posix()
