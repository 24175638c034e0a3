"""Read CVAT's native XML: "CVAT for images", which lists images, and "CVAT for video", which lists tracks."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from xml.etree.ElementTree import Element

from sa_yolo.data.formats import masks
from sa_yolo.data.formats.errors import LabelFileError, translate_parse_errors
from sa_yolo.data.formats.reader import (
    MAX_INDEX_BYTES,
    DeclaredSize,
    RawAnnotation,
    ReaderContext,
    normalize_class_name,
    parse_declared_size,
    parse_flag,
)
from sa_yolo.data.formats.shapes import RawShape, make_ellipse, make_polygon, make_rotated_box, merge_groups
from sa_yolo.data.formats.syntax import load_xml
from sa_yolo.io.directory import get_parent_directory, get_stem, infer_split

_ZERO_AREA_SHAPES = ("points", "polyline", "skeleton", "cuboid")
_NON_SHAPE_TAGS = ("tag", "attribute", "track")
_FRAME_NAME = re.compile(r"frame_(\d{6,})")
_EXPORT_HINT = 'export it as "CVAT for images", with "Save images"'

# A shape's element, its attributes (including those inherited from its track), and its location.
_ShapeEntry = tuple[Element, Mapping[str, str], str]


def read_cvat(context: ReaderContext, files: list[str]) -> None:
    for path in files:
        with context.collect_errors(path):
            root = load_xml(context, path, MAX_INDEX_BYTES)
            if root.tag != "annotations":
                raise LabelFileError(f"not a CVAT file: it starts with <{root.tag}>, not <annotations>")
            context.declare_classes(_parse_class_names(root))
            _read_images(context, path, root)
            if root.find("image") is None or root.find("track") is not None:
                _read_tracks(context, path, root)
    context.report_unlabelled_images("no CVAT file lists it")


def _parse_class_names(root: Element) -> list[str]:
    names = []
    for label in root.iterfind("meta/*/labels/label"):
        is_part = bool(label.findtext("parent"))  # of a skeleton
        if not is_part and label.findtext("type") not in (*_ZERO_AREA_SHAPES, "tag"):
            names.append(normalize_class_name(label.findtext("name")))
    return [name for name in names if name]


def _infer_split(root: Element, path: str, subset: str, image: str) -> str | None:
    """A project declares each image's subset. A task or a job declares one subset for all images."""
    subset_name = subset or root.findtext("meta/task/subset") or root.findtext("meta/job/subset") or ""
    return infer_split(subset_name.strip()) or infer_split(path) or infer_split(get_parent_directory(image))


def _read_images(context: ReaderContext, path: str, root: Element) -> None:
    for image_index, element in enumerate(root.findall("image")):
        location = f"image {element.get('id', image_index)}"
        subset = element.get("subset", "")
        with translate_parse_errors(location):
            declared_name = element.attrib["name"]
            size = parse_declared_size(element.get("width"), element.get("height"))
        image = context.find_image(path, declared_name, subset)
        if image is not None:
            entries = [(child, child.attrib, f"{location}, shape {index}") for index, child in enumerate(element, 1)]
            split = _infer_split(root, path, subset, image)
            context.annotations.append(
                RawAnnotation(
                    image, path, _parse_shapes(context, path, entries), split, size, declared_name=declared_name
                )
            )


def _read_tracks(context: ReaderContext, path: str, root: Element) -> None:
    """The export contains every frame of a track, not only keyframes. A frame without shapes is background."""
    entries: dict[tuple[str, int], list[_ShapeEntry]] = defaultdict(list)
    sizes: dict[tuple[str, int], DeclaredSize] = {}
    size_by_task = _parse_video_sizes(root)
    for track in root.findall("track"):
        for element in track:
            if element.tag in _NON_SHAPE_TAGS or parse_flag(element.get("outside")):
                continue
            location = f"track {track.get('id')}, frame {element.get('frame')}"
            with translate_parse_errors(location):
                key = (track.get("subset", ""), int(element.attrib["frame"]))
            entries[key].append((element, track.attrib | element.attrib, location))
            size = size_by_task.get(track.get("task_id"))
            if size is not None:
                sizes[key] = size

    subsets = {subset for subset, _ in entries if subset} | set(root.findtext("meta/project/subsets", "").splitlines())
    frames = _match_frames_to_images(context, path, root, subsets)
    for key, image in frames.items():
        shapes = _parse_shapes(context, path, entries.get(key, []))
        context.annotations.append(
            RawAnnotation(image, path, shapes, _infer_split(root, path, key[0], image), sizes.get(key))
        )
    for _, frame in entries.keys() - frames.keys():
        context.add_problem(path, f"left out: there is no image called frame_{frame:06}")


def _parse_video_sizes(root: Element) -> dict[str | None, DeclaredSize]:
    """Return frame sizes keyed by task id in a project, or by None for a single task or job."""
    sizes: dict[str | None, DeclaredSize] = {}
    elements_by_task: dict[str | None, Element | None] = {None: root.find("meta")}
    elements_by_task |= {task.findtext("id"): task for task in root.iterfind("meta/project/tasks/task")}
    for task_id, task_element in elements_by_task.items():
        size = None if task_element is None else task_element.find(".//original_size")
        if size is not None:
            with translate_parse_errors("original_size"):
                sizes[task_id] = parse_declared_size(size.findtext("width"), size.findtext("height"))
    return sizes


def _match_frames_to_images(
    context: ReaderContext, path: str, root: Element, subsets: set[str]
) -> dict[tuple[str, int], str]:
    """Map each (subset, frame number) to an image, since tracks contain no file names."""
    label_directory = get_parent_directory(path)
    images = [
        image for image in context.directory.images if image.startswith(f"{label_directory}/")
    ] or context.directory.images
    frames: dict[tuple[str, int], str] = {}
    for image in images:
        name_match = _FRAME_NAME.fullmatch(get_stem(image))
        if name_match:
            parent = get_parent_directory(image).rpartition("/")[2]
            key = (parent if parent in subsets else "", int(name_match[1]))
            if frames.setdefault(key, image) != image:
                raise LabelFileError(
                    f"a frame number is ambiguous: it could be {frames[key]} or {image}; {_EXPORT_HINT}"
                )
    if frames or root.find("track") is None:
        return frames
    return _match_frames_by_order(context, path, root, images)


def _match_frames_by_order(
    context: ReaderContext, path: str, root: Element, images: list[str]
) -> dict[tuple[str, int], str]:
    """An image task numbers its frames in file name order, unless the user selected another order."""

    def get_natural_sort_key(image: str) -> str:
        return re.sub(r"\d+", lambda digits: digits[0].zfill(20), image)

    has_all_task_images = root.findtext("meta/task/size") == str(len(images))
    starts_at_zero = root.findtext("meta/task/start_frame", "0") == "0" and not root.findtext("meta/task/frame_filter")
    if not (has_all_task_images and starts_at_zero and images == sorted(images, key=get_natural_sort_key)):
        raise LabelFileError(f"its tracks give frame numbers, and no image is called frame_NUMBER; {_EXPORT_HINT}")
    context.add_problem(path, "its tracks give only frame numbers, which are assumed to index the images in name order")
    return {("", frame): image for frame, image in enumerate(images)}


def _parse_shapes(context: ReaderContext, path: str, entries: Iterable[_ShapeEntry]) -> list[RawShape]:
    shapes = []
    for element, attributes, location in entries:
        if element.tag in _ZERO_AREA_SHAPES:
            context.report_zero_area_shape(path, location, element.tag)
        elif element.tag not in _NON_SHAPE_TAGS:
            # Grouped polygons and masks with the same label are the visible parts of one instance.
            group = attributes.get("group_id", "0")
            is_instance_part = element.tag in ("polygon", "mask") and group != "0"
            with translate_parse_errors(location):
                shapes.append((group if is_instance_part else None, _parse_shape(element.tag, attributes, location)))
    return merge_groups(shapes)


def _parse_shape(shape_type: str, attributes: Mapping[str, str], location: str) -> RawShape:
    def parse_floats(*keys: str) -> list[float]:
        return [float(attributes[key]) for key in keys]

    name = normalize_class_name(attributes["label"])
    degrees = float(attributes.get("rotation") or 0)
    if shape_type == "box":
        left, top, right, bottom = parse_floats("xtl", "ytl", "xbr", "ybr")
        return make_rotated_box(name, (left, top, right, bottom), degrees, location)
    if shape_type == "polygon":
        points = [pair.split(",") for pair in attributes["points"].strip().strip(";").split(";")]
        return make_polygon(name, [(float(x), float(y)) for x, y in points], location)
    if shape_type == "ellipse":
        return make_ellipse(name, parse_floats("cx", "cy"), parse_floats("rx", "ry"), degrees, location)
    if shape_type == "mask":
        counts = [int(count) for count in attributes["rle"].split(",")]
        width, height = map(int, parse_floats("width", "height"))
        if sum(counts) == (width + 1) * (height + 1):  # some releases wrote each side 1 px short
            width, height = width + 1, height + 1
        return masks.decode_cvat_rle(name, counts, (width, height), location, origin=parse_floats("left", "top"))
    raise LabelFileError(f"unknown shape type <{shape_type}>", location)
