"""Read a YOLO dataset's metadata: its data.yaml, class lists and image lists."""

import os
import posixpath
import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import yaml

from sa_yolo.data.formats.errors import LabelFileError, translate_parse_errors
from sa_yolo.data.formats.reader import ReaderContext, normalize_class_name
from sa_yolo.data.formats.syntax import load_json
from sa_yolo.data.formats.yolo_rows import RowLayout
from sa_yolo.io.directory import (
    DirectoryIndex,
    get_parent_directory,
    get_stem,
    group_by_key,
    infer_split,
    normalize_case,
)
from sa_yolo.io.file_types import IMAGE_SUFFIXES, get_suffix

MAX_YAML_BYTES = 2**20
MAX_YAML_ALIASES = 20
MAX_YAML_DEPTH = 20
_NAME_FILES = ("classes.txt", "obj.names", "classes.names", "_darknet.labels")
_LABEL_STUDIO_NAMES = "notes.json"
_SPLIT_NAMES = ("train", "training", "val", "valid", "validation", "test", "testing")
_NULL_VALUES = ("", "~", "null", "None")

NamesByIndex = dict[int, str]  # by class index


@dataclass
class YoloLayout:
    """The images of each split, and the class names that apply to each label file."""

    splits: dict[str, list[str]] = field(default_factory=dict)
    names: NamesByIndex | None = None  # from a data.yaml, which applies to every file
    names_by_directory: dict[str, NamesByIndex] = field(default_factory=dict)
    row_layout: RowLayout | None = None  # if the data.yaml declares it

    @property
    def has_names(self) -> bool:
        return bool(self.names or self.names_by_directory)

    def get_class_names(self, label_file: str) -> NamesByIndex | None:
        """Return the names for `label_file`. LabelImg writes a classes.txt per directory, each with its own order."""
        if self.names or not self.names_by_directory:
            return self.names
        directory = label_file
        while directory:
            directory = get_parent_directory(directory)
            if directory in self.names_by_directory:
                return self.names_by_directory[directory]
        first, *others = self.names_by_directory.values()
        if any(other != first for other in others):
            raise LabelFileError(
                "there are several classes.txt that differ, and none in this file's directory; add one"
            )
        return first


def read_layout(context: ReaderContext, config_file: str | None) -> YoloLayout:
    """Read the layout and declare its classes. Raises `InvalidDatasetError` if a metadata file is invalid."""
    layout = YoloLayout()
    if config_file is None:
        layout.names_by_directory = _read_name_lists(context)
        for directory, notes_names in _read_notes_names(context).items():
            if set(layout.names_by_directory.get(directory, notes_names).values()) != set(notes_names.values()):
                context.add_problem(
                    directory or ".", "classes.txt and notes.json name different classes; notes.json is used"
                )
            layout.names_by_directory[directory] = notes_names
    else:
        with context.collect_errors(config_file):
            config = _load_config(context, config_file)
            layout.names = _parse_config_names(config)
            layout.row_layout = _parse_row_layout(config)
            layout.splits = _parse_config_splits(context, config_file, config)
            _check_against_notes(context, config_file, layout.names)
    context.raise_on_errors()
    layout.splits = layout.splits or _infer_splits(context)
    for names in [layout.names] if layout.names else layout.names_by_directory.values():
        context.declare_classes(names.values())
    return layout


def find_configs(context: ReaderContext) -> list[str]:
    """Return the shallowest YAML files that list class names. `data.yaml` takes precedence at the same depth."""

    def lists_names(path: str) -> bool:
        try:
            content = context.read_bytes(path, MAX_YAML_BYTES)
        except LabelFileError:
            return False
        return re.search(rb"(?m)^(\xef\xbb\xbf)?['\"]?names['\"]?\s*:", content) is not None

    def is_standard(path: str) -> bool:
        return normalize_case(posixpath.basename(path)) in ("data.yaml", "data.yml")

    config_files = [
        path for path in context.directory.list_files(".yaml", ".yml") if is_standard(path) or lists_names(path)
    ]
    rank = {path: (path.count("/"), not is_standard(path)) for path in config_files}
    return [path for path in config_files if rank[path] == min(rank.values())]


def _load_config(context: ReaderContext, path: str) -> dict[str, Any]:
    """Load every scalar as a string, so that classes named `no` or `1` keep their names."""
    text = context.read_text(path, MAX_YAML_BYTES)
    try:
        _check_limits(text)
        config = yaml.load(text, yaml.BaseLoader)
    except yaml.MarkedYAMLError as error:
        mark = error.context_mark or error.problem_mark
        raise LabelFileError(f"not valid YAML ({error.problem})", mark.line + 1 if mark else 1) from None
    except yaml.YAMLError:
        raise LabelFileError("not valid YAML") from None
    if not isinstance(config, dict) or "names" not in config:
        raise LabelFileError("it has no `names`, the list of classes")
    return config


def _check_limits(text: str) -> None:
    alias_count = depth = 0
    for event in yaml.parse(text, yaml.BaseLoader):
        if isinstance(event, yaml.AliasEvent):
            alias_count += 1
        elif isinstance(event, yaml.CollectionStartEvent):
            depth += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            depth -= 1
        if alias_count > MAX_YAML_ALIASES or depth > MAX_YAML_DEPTH:
            raise LabelFileError(
                f"over the limit of {MAX_YAML_ALIASES} YAML aliases or {MAX_YAML_DEPTH} nesting levels; simplify it"
            )


def _parse_row_layout(config: dict[str, Any]) -> RowLayout | None:
    task = str(config.get("task")).lower()
    if task in ("segment", "obb"):
        return RowLayout(oriented=task == "obb")
    return RowLayout(is_box=True) if task == "pose" or "kpt_shape" in config else None


def parse_class_names(declared_names: Any) -> NamesByIndex:
    """Parse a list of class names, or a mapping from class indices to names."""
    if isinstance(declared_names, str):
        declared_names = [declared_names]
    names = declared_names if isinstance(declared_names, dict) else dict(enumerate(declared_names))
    if not all(str(index).isdecimal() and isinstance(name, str) and name.strip() for index, name in names.items()):
        raise LabelFileError("`names` must be a list of class names, or a mapping from class indices to names")
    return _require_unique_names({int(index): normalize_class_name(name) for index, name in names.items()})


def _parse_config_names(config: dict[str, Any]) -> NamesByIndex:
    names = parse_class_names(config["names"])
    if config.get("nc", "") not in (*_NULL_VALUES, str(len(names))):
        raise LabelFileError(
            f"`names` lists {len(names)} classes, but `nc` is {str(config['nc'])[:30]!r}; correct one of them"
        )
    return names


def _read_name_lists(context: ReaderContext) -> dict[str, NamesByIndex]:
    """Return the classes of each directory that has a file with one name per line."""
    names_by_directory = {}
    for path in context.directory.list_files(".txt", ".names", ".labels"):
        if normalize_case(path.rpartition("/")[2]) not in _NAME_FILES:
            continue
        with context.collect_errors(path):
            names = [normalize_class_name(line) for line in context.read_text(path).rstrip().splitlines()]
            if "" in names:
                line = names.index("") + 1
                raise LabelFileError(
                    "a blank line makes the indices of the following classes ambiguous; remove it", line
                )
            names_by_directory[get_parent_directory(path)] = _require_unique_names(dict(enumerate(names)))
    return names_by_directory


def _read_notes_names(context: ReaderContext) -> dict[str, NamesByIndex]:
    """Label Studio's class indices are the ids in notes.json, whose order may differ from its classes.txt."""
    names_by_directory = {}
    for path in context.directory.list_files(".json"):
        if posixpath.basename(path) != _LABEL_STUDIO_NAMES:
            continue
        with context.collect_errors(path), translate_parse_errors("categories"):
            notes = load_json(context, path)
            if isinstance(notes, dict) and "categories" in notes:
                names = {
                    int(category["id"]): normalize_class_name(category["name"]) for category in notes["categories"]
                }
                if len(names) < len(notes["categories"]):
                    raise LabelFileError("two classes have the same id, so their rows are ambiguous; export as JSON")
                names_by_directory[get_parent_directory(path)] = _require_unique_names(names)
    return names_by_directory


def _check_against_notes(context: ReaderContext, config_file: str, names: NamesByIndex) -> None:
    """A data.yaml transcribed from Label Studio's classes.txt can have the right names in the wrong order."""
    notes_names = _read_notes_names(context).get(get_parent_directory(config_file), names)
    if notes_names != names and set(notes_names.values()) == set(names.values()):
        raise LabelFileError(
            f"it numbers the classes differently from {_LABEL_STUDIO_NAMES}; remove the one that is wrong"
        )


def _require_unique_names(names: NamesByIndex) -> NamesByIndex:
    for name, count in Counter(names.values()).items():
        if count > 1:
            raise LabelFileError(f"the class name {name!r} is listed twice; rename one, or merge their labels")
    return dict(sorted(names.items()))


def _parse_config_splits(context: ReaderContext, path: str, config: dict[str, Any]) -> dict[str, list[str]]:
    config_directory = get_parent_directory(path)
    bases = [config_directory]
    if isinstance(config.get("path"), str) and config["path"] not in _NULL_VALUES:
        # The YAML's directory takes precedence: a copied dataset still has the original's `path`.
        declared_root = _make_relative(context.directory, config_directory, config["path"])
        bases = (
            [config_directory, declared_root] if declared_root.startswith("..") else [declared_root, config_directory]
        )

    splits: dict[str, list[str]] = {}
    for key, value in config.items():
        is_cvat_subset = value == f"{key}.txt"  # subset names are user-defined
        if key.lower() not in _SPLIT_NAMES and not is_cvat_subset:
            continue
        split = infer_split(key) or "train"
        for entry in value if isinstance(value, list) else [value]:
            if not isinstance(entry, str):
                raise LabelFileError(f"`{key}` must be a directory, a list file, or a list of them")
            if entry in _NULL_VALUES:
                continue
            entry_path = _resolve_entry(context.directory, bases, entry, split)
            if entry_path is not None:
                splits.setdefault(split, []).extend(_expand_entry(context, entry_path, bases))
            elif split == "train":
                raise LabelFileError(f"`{key}: {entry}` does not exist; correct the path")
            else:
                context.add_problem(path, f"`{key}: {entry}` does not exist, and adds no images")
    return splits


def _infer_splits(context: ReaderContext) -> dict[str, list[str]]:
    """Use Darknet's top-level lists, which CVAT names after its subsets, or else the directory names."""
    directory = context.directory
    splits: dict[str, list[str]] = {}
    for path in directory.list_files(".txt"):
        if "/" in path:
            continue
        name = get_stem(path)
        is_list = name.lower() in _SPLIT_NAMES or f"obj_{name}_data" in directory.directories
        if is_list and not directory.find_images_by_stem(name):
            splits.setdefault(infer_split(name) or "train", []).extend(_expand_entry(context, path, [""]))
    return splits or group_by_key(
        (infer_split(get_parent_directory(path)) or "train", path) for path in directory.images
    )


def _expand_entry(context: ReaderContext, entry: str, bases: list[str]) -> list[str]:
    """Return the images that `entry` refers to: a directory, a list file or a single image."""
    directory = context.directory
    if get_suffix(entry) in IMAGE_SUFFIXES and os.path.isfile(directory.get_absolute_path(entry)):
        return [entry]
    if os.path.isdir(directory.get_absolute_path(entry)):
        directory.add_directory(entry)
        prefix = f"{entry}/" if entry else ""
        return [image for image in directory.images if image.startswith(prefix)]
    with context.collect_errors(entry):
        return _read_image_list(context, entry, bases)
    return []


def _read_image_list(context: ReaderContext, list_file: str, bases: list[str]) -> list[str]:
    directory = context.directory
    known_images = set(directory.images)
    bases = list(dict.fromkeys([get_parent_directory(list_file), *bases]))
    images = []
    for line_number, line in enumerate(context.read_text(list_file).splitlines(), 1):
        declared_name = line.strip().strip('"')
        if not declared_name:
            continue
        candidate_paths = [_make_relative(directory, base, declared_name) for base in bases]
        # An existing path outside the dataset is used literally. A missing one predates a move of the dataset.
        existing = [path for path in candidate_paths if path in known_images]
        existing = existing or [path for path in candidate_paths if os.path.isfile(directory.get_absolute_path(path))]
        matches = existing[:1] or context.finder.match_declared_name(declared_name, list_file)
        if len(matches) > 1:
            raise LabelFileError(
                f"an image name is ambiguous: {declared_name} could be {matches[0]} or {matches[1]}", line_number
            )
        if not matches:
            context.add_problem(list_file, f"line {line_number}: left out: there is no image called {declared_name}")
        images += matches
    return images


def _resolve_entry(directory: DirectoryIndex, bases: list[str], entry: str, split: str) -> str | None:
    """Resolve `entry` literally or, for Roboflow's `../train` and other machines' paths, by its longest suffix."""
    literal_paths = [_make_relative(directory, base, entry) for base in bases]
    path_suffixes = [
        _make_relative(directory, base, path_suffix)
        for path_suffix in _list_path_suffixes(entry, split)
        for base in bases
    ]
    paths_by_folded_name = {
        normalize_case(path): path for path in (*directory.directories, *directory.by_suffix.get(".txt", ()))
    }
    for path in (*literal_paths, *path_suffixes):
        if normalize_case(path) in paths_by_folded_name:
            return (
                path
                if os.path.exists(directory.get_absolute_path(path))
                else paths_by_folded_name[normalize_case(path)]
            )
    return next((path for path in literal_paths if os.path.exists(directory.get_absolute_path(path))), None)


def _list_path_suffixes(entry: str, split: str) -> list[str]:
    """Return the path without its first component, then without its first two, and so on."""
    parts = [part for part in entry.replace("\\", "/").split("/") if part not in ("", ".")]
    path_suffixes = ["/".join(parts[start:]) for start in range(1, len(parts))]
    if not path_suffixes:
        return []
    # A base name such as `images` alone could match another split's directory.
    starts_in_parent = parts[0] == ".."
    is_base_name_unambiguous = split[:3] in normalize_case(parts[-1]) or (
        len(parts) == 2 if starts_in_parent else split == "train"
    )
    return path_suffixes if is_base_name_unambiguous else path_suffixes[:-1]


def _make_relative(directory: DirectoryIndex, base: str, declared_path: str) -> str:
    path = os.path.normpath(os.path.join(directory.get_absolute_path(base), declared_path.replace("\\", "/")))
    try:
        path = os.path.relpath(path, directory.root).replace(os.sep, "/")
    except ValueError:  # on another drive
        return path
    return "" if path == "." else path
