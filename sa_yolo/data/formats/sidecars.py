"""Pair sidecar files (one label file per image) with their images by name."""

import posixpath
from collections.abc import Callable, Iterable
from typing import NamedTuple

from sa_yolo.data.formats.errors import LabelFileError
from sa_yolo.data.formats.reader import DeclaredSize, RawAnnotation, ReaderContext
from sa_yolo.data.formats.shapes import RawShape
from sa_yolo.io.directory import (
    find_closest_images,
    get_parent_directory,
    get_stem,
    infer_split,
    normalize_case,
    select_highest_scoring,
)

NO_IMAGE_MESSAGE = "left out: no image has this label file's name"


class Sidecar(NamedTuple):
    shapes: list[RawShape]
    size: DeclaredSize | None
    image_name: str = ""  # often stale, so it only breaks ties between images with the same stem


def read_sidecars(context: ReaderContext, files: Iterable[str], parse: Callable[[ReaderContext, str], Sidecar]) -> None:
    """Add an annotation for each of `files` that has an image. `report_unused_files` reports the others later."""
    for path in files:
        candidates = context.finder.match_label_file(path)
        if not candidates:
            continue
        try:
            sidecar = parse(context, path)
            image = select_image(candidates, path, sidecar.image_name)
        except LabelFileError as error:
            context.add_error(path, str(error))
        else:
            split = infer_split(get_parent_directory(image)) or infer_split(get_parent_directory(path))
            context.annotations.append(RawAnnotation(image, path, sidecar.shapes, split, sidecar.size))


def select_image(candidates: list[str], label_file: str, declared_name: str = "") -> str:
    """Select the image that `label_file` belongs to from `candidates`, which all match its name."""
    if len(candidates) == 1:
        return candidates[0]
    name = normalize_case(declared_name.replace("\\", "/").rpartition("/")[2])

    def score_match(image: str) -> tuple[bool, bool]:
        return get_stem(image) == get_stem(label_file), normalize_case(posixpath.basename(image)) == name

    images = select_highest_scoring(find_closest_images(candidates, label_file), score_match)
    if len(images) > 1:
        raise make_ambiguity_error(images[0], images[1])
    return images[0]


def make_ambiguity_error(image: str, other_image: str) -> LabelFileError:
    return LabelFileError(f"this label file could belong to {image} or to {other_image}; rename one")
