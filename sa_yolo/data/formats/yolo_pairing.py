"""Pair YOLO label files with their images."""

import os
import re
from collections.abc import Callable
from functools import lru_cache

from sa_yolo.data.formats.errors import LabelFileError
from sa_yolo.data.formats.reader import ReaderContext
from sa_yolo.data.formats.shapes import RawShape
from sa_yolo.data.formats.sidecars import make_ambiguity_error, select_image
from sa_yolo.io.directory import get_parent_directory, get_stem, group_by_key, normalize_case

_IMAGE_DIRECTORIES = ("images", "jpegimages", "imgs", "img", "image")
_NON_LABEL_STEMS = re.compile(r"(readme|licen[sc]e|notes?|classes|requirements|train|val|valid|trainval|test)(\..*)?$")
_ORPHAN_MESSAGE = "left out: no image of any split matches this label file"


def pair_by_layout(context: ReaderContext, images: list[str]) -> dict[str, str]:
    """Return each image's label file in a standard location: the mirrored `labels` directory, or next to it."""
    root = context.directory
    external_directories = {get_parent_directory(image) for image in images if image.startswith("../")}
    for directory in {
        label_directory for parent in external_directories for label_directory in _list_label_directories(parent)
    }:
        if os.path.isdir(root.get_absolute_path(directory)):
            root.add_directory(directory)

    files = group_by_key((normalize_case(path), path) for path in root.list_files(".txt"))
    pairs: dict[str, str] = {}
    image_by_label_file: dict[str, str] = {}
    for image in images:
        stem = get_stem(image)
        for label_directory in _list_label_directories(get_parent_directory(image)):
            matches = files.get(
                normalize_case(f"{label_directory}/{stem}.txt" if label_directory else f"{stem}.txt"), []
            )
            if len(matches) > 1:  # names that differ only in case
                matches = [path for path in matches if get_stem(path) == stem]
            if matches and matches[0] not in context.opened_files:  # class lists and image lists are not label files
                pairs[image] = matches[0]
                if image_by_label_file.setdefault(matches[0], image) != image:
                    context.add_error(matches[0], str(make_ambiguity_error(image_by_label_file[matches[0]], image)))
                break
    return pairs


@lru_cache(maxsize=4096)
def _list_label_directories(directory: str) -> list[str]:
    parts = directory.split("/") if directory else []
    mirrors = [
        [*parts[:index], "labels", *parts[index + 1 :]]
        for index in reversed(range(len(parts)))
        if parts[index].lower() in _IMAGE_DIRECTORIES
    ]
    fallbacks = [[*parts, "labels"], ["labels", *parts], [*parts[:-1], "labels"], [*parts[:-1], "annotations"]]
    return ["/".join(components) for components in (*mirrors, parts, *fallbacks)]


def pair_remaining_files(
    context: ReaderContext,
    images: set[str],
    sources: dict[str, list[str]],
    shapes: dict[str, list[RawShape]],
    parse: Callable[[str], list[RawShape]],
) -> None:
    """Extend `sources` and `shapes` with files in non-standard directories, or whose names an upload changed.

    If an image has labels in a standard location, another directory is used only if it adds other classes. One that
    repeats the same classes is a backup or a model's output.
    """
    primary_files = {image: paths[0] for image, paths in sources.items()}
    primary_directories = {get_parent_directory(path) for path in primary_files.values()}
    remaining_files = [path for path in context.directory.list_files(".txt") if path not in context.opened_files]
    remaining_files = [path for path in remaining_files if not _NON_LABEL_STEMS.match(normalize_case(get_stem(path)))]
    for directory, paths in group_by_key((get_parent_directory(path), path) for path in remaining_files).items():
        pairs = _match_files(context, paths, images, primary_files)
        if directory in primary_directories:
            for path in [path for path, image in pairs.items() if image in primary_files]:
                context.add_problem(path, _ORPHAN_MESSAGE)
                del pairs[path]

        shapes_by_file = {}
        for path, image in pairs.items():
            try:
                shapes_by_file[path] = parse(path)
            except LabelFileError as error:
                if image in primary_files:
                    context.add_problem(path, f"not understood, and its image has a label file already ({error})")
                else:
                    context.add_error(path, str(error))
        secondary_files = [path for path in shapes_by_file if pairs[path] in primary_files]
        added_classes = {shape.name for path in secondary_files for shape in shapes_by_file[path]}
        present_classes = {
            shape.name for path in secondary_files for shape in shapes.get(primary_files[pairs[path]], [])
        }
        for path, file_shapes in shapes_by_file.items():
            if added_classes & present_classes:
                context.add_problem(path, "left out: its directory repeats classes of the images' primary label files")
            else:
                sources.setdefault(pairs[path], []).append(path)
                shapes[path] = file_shapes


def _match_files(
    context: ReaderContext, paths: list[str], images: set[str], primary_files: dict[str, str]
) -> dict[str, str]:
    """Return the image of each file that has an unambiguous match, and report the other files."""
    pairs = {}
    for path in paths:
        candidates = context.finder.match_label_file(path)
        image = None
        try:
            image = select_image(candidates, path) if candidates else None
        except LabelFileError as error:
            if any(candidate in images and candidate not in primary_files for candidate in candidates):
                context.add_error(path, str(error))
        if image in images and not context.finder.mirrors_other_directory(path, image):
            pairs[path] = image
        else:
            context.add_problem(path, _ORPHAN_MESSAGE)
    return pairs
