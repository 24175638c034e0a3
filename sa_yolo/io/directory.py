"""A recursive index of an image directory, and the rules for matching file names."""

import os
import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cached_property, lru_cache
from operator import attrgetter
from pathlib import Path
from typing import Any

from sa_yolo.io.file_types import IMAGE_SUFFIXES
from sa_yolo.io.files import OUTPUT_MARKER

SYSTEM_FILES_REASON = "a system's own files"
ANNOTATED_IMAGES_REASON = "pictures that sa_yolo drew boxes on"
# The recycle bins, snapshots and thumbnail stores of operating systems and NAS devices, in lower case.
_SYSTEM_DIRECTORIES = re.compile(
    r"[#@~$](syno)?(recycled?([. _]?bin)?|(recently-)?snapshots?)"
    r"|@(eadir|tmp|sharebin|sharesnap|transcode|_*thumb|syno.*)"
    r"|recycler|recycle[ _]bin|trashbox|__macosx|system volume information|dfsrprivate|lost\+found|found\.\d{3}"
    r"|network (trash folder|recycle bin( \d+)?)|temporary items"
)
_MASK_DIRECTORIES = frozenset(
    {"SegmentationClass", "SegmentationObject", "masks_machine", "masks_human", "masks_instances"}
)
_ANNOTATED_IMAGE_DIRECTORIES = ("pictures", "crops")
_SPLIT_WORD = re.compile(
    r"(?<![a-z])(?:(?P<train>train(?:ing|val)?)|(?P<val>val(?:id(?:ation)?)?)|(?P<test>test(?:ing)?))(?:set)?(?![a-z])"
)
_GENERIC_WORDS = re.compile(r"([^a-z]|set|split|data|images?|imgs?|photos|labels?|annotations?|xmls?|v(?=\d))*")


class DirectoryIndex:
    """An index of every file below `root`. All paths are strings, relative to `root`, with forward slashes.

    Attributes:
        by_suffix: The indexed files, by lower-case suffix.
        directories: The scanned directories.
        skip_reasons: The reason for each skipped file or directory. detections.json stores these strings.
        unreadable: The OS error message for each directory that could not be listed.

    Example:
        >>> DirectoryIndex(Path("images")).list_files(".xml")  # doctest: +SKIP
        ['north/a.xml', 'south/b.xml']
    """

    def __init__(self, root: Path) -> None:
        self.root = root
        self.by_suffix: dict[str, list[str]] = defaultdict(list)
        self.directories: set[str] = set()
        self.skip_reasons: dict[str, str] = {}
        self.unreadable: dict[str, str] = {}
        self._prefix = os.path.join(root, "")
        self.add_directory("")

    def add_directory(self, directory: str) -> None:
        """Index `directory` recursively. It may be outside the root, if a data.yaml refers to it."""
        if directory in self.directories:
            return
        real_path = Path(os.path.realpath(self.get_absolute_path(directory)))
        if any(_has_annotated_images(ancestor) for ancestor in (real_path, *real_path.parents)):
            self.skip_reasons[directory or "."] = ANNOTATED_IMAGES_REASON
            return
        self._scan_directory(directory, frozenset())
        for cached_name in ("images", "masks", "_images_by_stem", "_images_by_name"):
            self.__dict__.pop(cached_name, None)

    def _scan_directory(self, directory: str, parents: frozenset[str]) -> None:
        real_path = os.path.realpath(self.get_absolute_path(directory))
        if real_path in parents or directory in self.directories:  # a symlink cycle, or already indexed
            return
        try:
            entries = sorted(os.scandir(real_path), key=attrgetter("name"))
        except OSError as error:
            if not directory:
                raise
            self.unreadable[directory] = error.strerror or str(error)
            return
        if parents and os.path.exists(os.path.join(real_path, OUTPUT_MARKER)):
            self.skip_reasons[directory] = "a folder that sa_yolo wrote"
            return
        self.directories.add(directory)
        prefix = f"{directory}/" if directory else ""
        for entry in entries:
            name = entry.name
            path = prefix + name
            if name.startswith("."):
                self.skip_reasons[path] = "hidden"
            elif entry.is_dir():
                reason = _get_skip_reason(entry)
                if reason:
                    self.skip_reasons[path] = reason
                else:
                    self._scan_directory(path, parents | {real_path})
            elif entry.is_file() or not os.path.exists(entry.path):  # the reader reports a broken symlink
                self.by_suffix[name[name.rfind(".") :].lower()].append(path)
            else:
                self.skip_reasons[path] = "not an ordinary file"  # reading a pipe would hang

    def get_absolute_path(self, path: str) -> str:
        return self._prefix + path

    def list_files(self, *suffixes: str) -> list[str]:
        """Return the sorted paths of the files with any of `suffixes`."""
        return sorted(path for suffix in suffixes for path in self.by_suffix.get(suffix, ()))

    @cached_property
    def masks(self) -> list[str]:
        """The PNG files in a `masks` directory that have the same stem as an image elsewhere."""
        candidates = [path for path in self.list_files(".png") if "masks" in normalize_case(path).split("/")[:-1]]
        if not candidates:
            return []
        image_paths = set(self.list_files(*IMAGE_SUFFIXES)) - set(candidates)
        stems = {normalize_case(get_stem(path)) for path in image_paths}
        return [path for path in candidates if normalize_case(get_stem(path)) in stems]

    @cached_property
    def images(self) -> list[str]:
        """The image files, excluding `masks`."""
        masks = set(self.masks)
        return [path for path in self.list_files(*IMAGE_SUFFIXES) if path not in masks]

    @cached_property
    def _images_by_stem(self) -> dict[str, list[str]]:
        return group_by_key((normalize_case(get_stem(path)), path) for path in self.images)

    @cached_property
    def _images_by_name(self) -> dict[str, list[str]]:
        return group_by_key((normalize_case(posixpath.basename(path)), path) for path in self.images)

    def find_images_by_stem(self, stem: str) -> list[str]:
        return self._images_by_stem.get(normalize_case(stem), [])

    def find_images_by_name(self, recorded_path: str) -> list[str]:
        return match_path_suffix(recorded_path, self._images_by_name)


def is_system_directory(name: str) -> bool:
    """Return whether `name` is that of a recycle bin, a snapshot store or a thumbnail store."""
    return bool(_SYSTEM_DIRECTORIES.fullmatch(name.lower()))


def _get_skip_reason(entry: os.DirEntry[str]) -> str | None:
    if is_system_directory(entry.name):
        return SYSTEM_FILES_REASON
    if entry.name in _MASK_DIRECTORIES:
        return "masks, which are no photos"
    if _has_annotated_images(Path(entry.path)):
        return ANNOTATED_IMAGES_REASON
    return None


def _has_annotated_images(directory: Path) -> bool:
    """Return whether `predict` wrote `directory`. An output directory that was not empty beforehand has no marker."""
    if directory.name not in _ANNOTATED_IMAGE_DIRECTORIES:
        return False
    output_directory = directory.parent
    has_records = (output_directory / "detections.json").exists() and (output_directory / "detections.csv").exists()
    return has_records or (output_directory / OUTPUT_MARKER).exists()


def match_path_suffix(recorded_path: str, paths_by_name: dict[str, list[str]]) -> list[str]:
    """Return the paths that share the most trailing components with `recorded_path`.

    Args:
        recorded_path: A path from a label file, possibly written on another machine.
        paths_by_name: The candidate paths, keyed by `normalize_case` of their file name.
    """
    *path_parts, name = _split_path(recorded_path.replace("\\", "/"))
    return select_highest_scoring(
        paths_by_name.get(name, []), lambda path: count_common_prefix(path_parts[::-1], _split_path(path)[-2::-1])
    )


def normalize_case(text: str) -> str:
    """Apply case folding and Unicode NFC, so that names that are equal on Windows and macOS compare equal."""
    return text.lower() if text.isascii() else unicodedata.normalize("NFC", text).casefold()


def get_stem(path: str) -> str:
    """Return the file name without its suffix."""
    return path[path.rfind("/") + 1 : path.rfind(".")]


def get_parent_directory(path: str) -> str:
    return path.rpartition("/")[0]


@lru_cache(maxsize=4096)
def infer_split(path: str) -> str | None:
    """Return the first split named in `path`, by a directory (`valid`) or a file (`instances_val2017.json`).

    In a directory name, only generic words such as `images` may follow the split name: `Test Bay` is a site.
    """
    for part in path.lower().split("/"):
        is_file = part.endswith((".json", ".txt", ".xml", ".csv"))
        for match in _SPLIT_WORD.finditer(part):
            if is_file or _GENERIC_WORDS.fullmatch(part, match.end()):
                return match.lastgroup
    return None


def find_closest_images(images: list[str], label_file: str) -> list[str]:
    """Return the candidates in `images` whose directories are most similar to that of `label_file`."""
    if len(images) < 2:
        return images
    label_parts = _split_path(label_file)[:-1]
    split = infer_split(get_parent_directory(label_file)) or infer_split(label_file)

    def score_similarity(image: str) -> tuple[bool, int, bool]:
        path_parts = _split_path(image)[:-1]
        common_count = count_common_prefix(label_parts, path_parts) + count_common_prefix(
            label_parts[::-1], path_parts[::-1]
        )
        return path_parts == label_parts, common_count, infer_split(get_parent_directory(image)) == split

    return select_highest_scoring(images, score_similarity)


def group_by_key(pairs: Iterable[tuple[str, str]]) -> dict[str, list[str]]:
    """Group the values of (key, value) `pairs` by key."""
    groups = defaultdict(list)
    for key, value in pairs:
        groups[key].append(value)
    return dict(groups)


def select_highest_scoring(paths: list[str], score_function: Callable[[str], Any]) -> list[str]:
    """Return all `paths` that tie for the highest score."""
    if len(paths) < 2:
        return paths
    scores = [score_function(path) for path in paths]
    max_score = max(scores)
    return [path for path, score in zip(paths, scores, strict=True) if score == max_score]


def count_common_prefix(first: list[str], second: list[str]) -> int:
    """Return the length of the common prefix of two lists."""
    for index, (first_item, second_item) in enumerate(zip(first, second, strict=False)):
        if first_item != second_item:
            return index
    return min(len(first), len(second))


def _split_path(path: str) -> list[str]:
    return normalize_case(path).split("/")
