"""Detect the label formats in a directory from the first bytes of its files."""

import posixpath
import re

from sa_yolo.data.detection_dataset import LabelFormat
from sa_yolo.data.formats import createml, mask_images, supervisely
from sa_yolo.data.formats.reader import ReaderContext
from sa_yolo.io.directory import get_parent_directory, normalize_case
from sa_yolo.io.file_types import get_suffix

# The sidecar formats (one label file per image), and their file suffixes.
SIDECAR_SUFFIXES: dict[LabelFormat, str] = {
    "yolo": ".txt",
    "voc": ".xml",
    "labelme": ".json",
    "supervisely": ".json",
    "dota": ".txt",
}
_LABEL_SUFFIXES = (".txt", ".xml", ".json", ".csv", ".ndjson", ".jsonl")
_UNSUPPORTED_TEXT_SUFFIXES = (".tsv",)
_BINARY_LABEL_SUFFIXES = (".tfrecord", ".record")
_PREFIX_BYTES = 1 << 16
_NDJSON_PATTERN = rb'"type":\s*"dataset"'

# For each suffix, the signature of each format. The first match wins.
_FORMAT_PATTERNS: dict[str, dict[LabelFormat, bytes]] = {
    ".txt": {
        "dota": rb"(?m)^[ \t]*([-+.eE\d]+[ \t]+){8}[^-+.\d\s#]",
        "yolo": rb"(?m)^[^\w\n]{0,40}\d[-+.eE\d]*([ \t,;]+[-+.eE\d]+){4}",
    },
    ".xml": {
        "voc": rb"<annotation[\s>/]",
        "cvat": rb"<annotations[^>]*>\s*(<!--[^>]*>\s*)?<(version|meta|image|track)\b",
    },
    ".csv": {
        "via": rb"(?i)region.shape.attributes",
        "tensorflow-csv": rb"(?im)^(?=.*(file|image|path))(?=.*\bx[_ ]?min\b)(?=.*\by[_ ]?max\b)",
    },
    ".ndjson": {"ndjson": _NDJSON_PATTERN},
    ".jsonl": {"ndjson": _NDJSON_PATTERN},
}
# The JSON signatures: any one of these keys identifies the format.
_FORMAT_JSON_KEYS: dict[LabelFormat, tuple[str, ...]] = {
    "via": ("_via_settings", "_via_img_metadata", "shape_attributes", "file_attributes", "vid_list"),
    "labelme": ("imagePath", "imageData", "shape_type"),
    "label-studio": ("from_name", "original_width", "lead_time", "file_upload", "was_cancelled", "inner_id"),
}
_COCO_NAMES = re.compile(r"instances|annotation|coco")
_OTHER_COCO_TASKS = ("captions_", "person_keypoints_", "panoptic_", "stuff_", "image_info_")
_OUTPUT_FILE_NAMES = ("findings.csv", "detections.csv", "coco_results.json", "coco_ground_truth.json")
_LABEL_WORDS = re.compile(
    rb"(?i)b_?box|bounding_?box|bndbox|x_?min|\bx1\b|\bxtl\b|polygon|\bpoints\b|\bregions\b|\bannotations?\b|labels\b"
)
_ROW_OF_NUMBERS = re.compile(rb"(?<![-\w.])([-\d.]{1,30}[ \t,;]+){3}[-\d.]")


def find_label_files(context: ReaderContext) -> dict[LabelFormat, list[str]]:
    """Return the label files of each format that is present. A sidecar format has only one example file."""
    files_by_format: dict[LabelFormat, list[str]] = {}
    for suffix in _LABEL_SUFFIXES:
        known_directories = set()  # for sidecar formats, one file per directory is enough
        for path in context.directory.list_files(suffix):
            is_known = get_parent_directory(path) in known_directories
            if is_known and suffix == ".txt":
                continue
            is_paired = bool(context.finder.match_label_file(path))
            needs_detection = not is_known if is_paired else suffix != ".txt"
            format = detect_format(context, path) if needs_detection else None
            if format in SIDECAR_SUFFIXES and is_paired:
                known_directories.add(get_parent_directory(path))
                files_by_format.setdefault(format, [path])
            elif format is not None and format not in SIDECAR_SUFFIXES:
                files_by_format.setdefault(format, []).append(path)

    color_maps = files_by_format.pop("masks", [])
    if any(posixpath.basename(path) == mask_images.CLASS_DIRECTORY for path in context.directory.skip_reasons):
        color_maps += [
            path for path in context.directory.list_files(".txt") if path.endswith(mask_images.LABEL_MAP_FILE)
        ]
    return files_by_format | ({"masks": color_maps} if color_maps else {})


def guess_format_by_suffix(context: ReaderContext) -> dict[LabelFormat, list[str]]:
    """Guess the format of a directory whose label files are all invalid or empty, so that its reader reports why."""
    for format in ("voc", "labelme", "yolo"):
        for path in context.directory.list_files(SIDECAR_SUFFIXES[format]):
            if context.finder.match_label_file(path):
                return {format: [path]}
    return {}


def detect_format(context: ReaderContext, path: str) -> LabelFormat | None:
    """Return the label format of the file at `path`, or None if it is not recognized."""
    prefix = _read_prefix(context, path)
    if get_suffix(path) == ".json":
        return _detect_json_format(path, prefix)
    patterns = _FORMAT_PATTERNS.get(get_suffix(path), {})
    return next((format for format, pattern in patterns.items() if re.search(pattern, prefix)), None)


def _detect_json_format(path: str, prefix: bytes) -> LabelFormat | None:
    if _is_non_label_file(path, prefix):
        return None
    if supervisely.is_in_label_directory(path) and _has_key(prefix, "objects"):
        return "supervisely"
    is_list = prefix.startswith(b"[")
    if (
        not is_list
        and _has_key(prefix, "file_name")
        and _has_key(prefix, "images")
        and not _has_key(prefix, "from_name")
    ):
        return "coco"  # regardless of any extra keys in its image entries
    for format, keys in _FORMAT_JSON_KEYS.items():
        if _has_key(prefix, *keys):
            return format
    if _has_key(prefix, "data") and _has_key(prefix, "annotations", "completions") and _has_key(prefix, "result"):
        return "label-studio"
    is_image_list = _has_key(prefix, *createml.IMAGE_KEYS) and _has_key(prefix, *createml.ANNOTATION_KEYS)
    if is_list and is_image_list and not _has_key(prefix, "data"):
        return "createml"
    if is_list:  # JSON-MIN can start with a long mask; any other list may be a model's results
        return "label-studio" if _has_key(prefix, "rle", "imageDataURL", "rectanglelabels", "polygonlabels") else None
    if _has_key(prefix, "colors") and (b'"rgb"' in prefix or b'"grayscale"' in prefix):
        return "masks"
    if _has_key(prefix, "filename") and _has_key(prefix, "regions"):
        return "via"
    if _has_key(prefix, "shapes") and not _has_key(prefix, "tracks"):
        return "labelme"
    return "coco" if _may_be_coco(path, prefix) else None


def _may_be_coco(path: str, prefix: bytes) -> bool:
    """Accept a file whose `images` come later, or a damaged one, but not a class list such as notes.json."""
    is_complete = prefix.rstrip().endswith(b"}") and len(prefix) < _PREFIX_BYTES // 2
    if _has_key(prefix, "images") and _has_key(prefix, "annotations", "categories"):
        return True
    has_coco_name = bool(_COCO_NAMES.search(normalize_case(posixpath.basename(path))))
    return not is_complete and (has_coco_name or _has_key(prefix, "images", "category_id", "supercategory"))


def _is_non_label_file(path: str, prefix: bytes) -> bool:
    """Recognize COCO files for other tasks, and this package's output files."""
    name = normalize_case(posixpath.basename(path))
    is_report = _has_key(prefix, "images") and _has_key(prefix, "xyxy", "problems")
    return name.startswith(_OTHER_COCO_TASKS) or name in _OUTPUT_FILE_NAMES or is_report


def _has_key(prefix: bytes, *keys: str) -> bool:
    """Return whether any of `keys` occurs. A substring search is many times faster than a regular expression."""
    return any(f'"{key}":'.encode() in prefix for key in keys)


def find_unread_label_files(context: ReaderContext) -> dict[str, LabelFormat | None]:
    """Return the label-like files that no reader opened, each with its format, or None if that is unknown."""
    unread: dict[str, LabelFormat | None] = dict.fromkeys(context.directory.list_files(*_BINARY_LABEL_SUFFIXES))
    for path in context.directory.list_files(*_LABEL_SUFFIXES, *_UNSUPPORTED_TEXT_SUFFIXES):
        if path in context.opened_files:
            continue
        format = detect_format(context, path)
        if format is not None or _looks_like_labels(context, path):
            unread[path] = format
    return unread


def _looks_like_labels(context: ReaderContext, path: str) -> bool:
    name = normalize_case(posixpath.basename(path))
    prefix = _read_prefix(context, path)
    if name.startswith(("readme", "licen")) or _is_non_label_file(path, prefix):
        return False
    if name.endswith(".txt"):
        return bool(_ROW_OF_NUMBERS.search(prefix))
    lists_images = re.search(rb"(?i)\.(jpe?g|png)\b", prefix) and _ROW_OF_NUMBERS.search(prefix)
    return bool(_LABEL_WORDS.search(name.encode(errors="replace") + b" " + prefix) or lists_images)


def _read_prefix(context: ReaderContext, path: str) -> bytes:
    try:
        with open(context.directory.get_absolute_path(path), "rb") as file:
            prefix = file.read(_PREFIX_BYTES)
    except OSError:
        return b""
    # Removing null bytes lets UTF-16 be detected too, so that the reader can reject it with the reason.
    return prefix.replace(b"\0", b"").replace(b'" :', b'":').lstrip(b"\xef\xbb\xbf\xff\xfe \t\r\n")
