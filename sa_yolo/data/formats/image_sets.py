"""Read the lists in VOC's `ImageSets` directory, which assign splits to the images under its parent directory."""

import posixpath
import re

from sa_yolo.data.formats.reader import RawAnnotation, ReaderContext
from sa_yolo.io.directory import get_stem, infer_split, normalize_case

_LIST_FILE = re.compile(r"(?P<root>.*/|)imagesets/(?:(?P<task>main|segmentation)/)?(?P<name>[^/]+)\.txt")
_SPLIT_NAMES = ("train", "training", "val", "valid", "validation", "test", "testing")
_TRAINVAL = "trainval"

SplitLists = dict[str, set[str]]  # the image names of each split


def assign_splits(context: ReaderContext, task: str = "main") -> None:
    """Assign each annotation's split. An image in two lists is in both splits, and an unlisted image is skipped."""
    lists_by_root = _read_lists(context, task)
    if not lists_by_root:
        return
    annotations = []
    for annotation in context.annotations:
        roots = [root for root in lists_by_root if normalize_case(annotation.source).startswith(root)]
        if not roots:
            annotations.append(annotation)
            continue
        splits = _find_splits(annotation, lists_by_root[max(roots, key=len)])
        if not splits:
            context.add_problem(annotation.image, "left out: no list in ImageSets has it")
        annotations += [annotation._replace(split=split) for split in splits]
    context.annotations = annotations


def _read_lists(context: ReaderContext, task: str) -> dict[str, SplitLists]:
    files = context.directory.list_files(".txt")
    cvat_roots = {normalize_case(path).removesuffix("labelmap.txt") for path in files if path.endswith("labelmap.txt")}
    lists: dict[str, SplitLists] = {}
    for path in files:
        path_match = _LIST_FILE.fullmatch(normalize_case(path))
        if not path_match or path_match["task"] not in (None, task):
            continue
        name = path_match["name"]
        is_standard = name in (*_SPLIT_NAMES, _TRAINVAL)
        if not is_standard and path_match["root"] not in cvat_roots:  # CVAT names its lists after the user's subsets
            continue
        with context.collect_errors(path):
            lines = [normalize_case(line.strip()).replace("\\", "/") for line in context.read_text(path).splitlines()]
            lines = [line for line in lines if line]
            if not is_standard and _is_class_list(name, lines):
                continue
            split = name if name == _TRAINVAL else infer_split(name) or "train"
            lists.setdefault(path_match["root"], {}).setdefault(split, set()).update(lines)
    return lists


def _is_class_list(name: str, lines: list[str]) -> bool:
    """`CLASS_SUBSET.txt` flags each image with 1, 0 or -1 for the presence of that class."""
    return "_" in name and all(re.search(r"\s(-1|0|1)$", line) for line in lines)


def _find_splits(annotation: RawAnnotation, lists: SplitLists) -> list[str]:
    """A line is an image's name or stem, with enough parent directories to make it unique."""
    for names in _list_name_variants(annotation):
        splits = {split for split, listed_names in lists.items() if not listed_names.isdisjoint(names)}
        if splits:
            if _TRAINVAL in splits and splits.isdisjoint(("train", "val")):
                splits.add("train")
            return sorted(splits - {_TRAINVAL})
    return []


def _list_name_variants(annotation: RawAnnotation) -> list[set[str]]:
    """Return the names that could refer to the image, from its full relative path to its base name."""
    *directories, name = normalize_case(annotation.image).split("/")
    names = (name, get_stem(name), normalize_case(get_stem(annotation.source)))
    return [
        {posixpath.join(*directories[start:], variant) for variant in names} for start in range(len(directories) + 1)
    ]
