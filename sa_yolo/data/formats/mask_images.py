"""Read segmentation masks: one PNG per image, and a color map file that assigns a class to each color.

CVAT writes `labelmap.txt`, `SegmentationClass` and `SegmentationObject`. X-AnyLabeling writes `masks`, using the
user's JSON color map.
"""

import os
import posixpath
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from sa_yolo.core.boxes import compute_pairwise_iou
from sa_yolo.core.errors import UserError
from sa_yolo.data.formats import image_sets, masks
from sa_yolo.data.formats.errors import LabelFileError, translate_parse_errors
from sa_yolo.data.formats.reader import ReaderContext, normalize_class_name
from sa_yolo.data.formats.shapes import RawShape
from sa_yolo.data.formats.sidecars import Sidecar, read_sidecars
from sa_yolo.data.formats.syntax import load_json
from sa_yolo.io.directory import DirectoryIndex, get_parent_directory
from sa_yolo.io.image_loading import open_image

LABEL_MAP_FILE = "labelmap.txt"
CLASS_DIRECTORY = "SegmentationClass"
_INSTANCE_DIRECTORY = "SegmentationObject"
_BACKGROUND_NAMES = ("background", "_background_", "ignored", "__ignore__")
_VOC_BORDER_COLOR = (224, 224, 192)
_MIN_DUPLICATE_IOU = 0.8

ColorMap = dict[int, str]  # class names by packed color, with "" for the background


class _MaskSource(NamedTuple):
    colors: ColorMap
    instance_file: str | None  # separates touching instances of one class


def read_mask_images(context: ReaderContext, color_map_files: list[str]) -> None:
    mask_sources = _find_cvat_masks(context)
    json_files = [path for path in color_map_files if path.lower().endswith(".json")]
    if len(json_files) > 1:
        raise UserError(f"{context.directory.root} contains the color maps {' and '.join(json_files)}. Keep only one.")
    for path in json_files:
        with context.collect_errors(path):
            mask_source = _MaskSource(_read_json_color_map(context, path), None)
            mask_sources |= dict.fromkeys(context.directory.masks, mask_source)
    read_sidecars(context, mask_sources, lambda context, path: _parse_mask(context, path, mask_sources[path]))
    context.report_unlabelled_images("no mask has its name")
    image_sets.assign_splits(context, "segmentation")


def add_mask_instances(context: ReaderContext) -> None:
    """Add the brush instances of a CVAT VOC export, whose XML files contain only the boxes."""
    mask_sources = _find_cvat_masks(context)
    for annotation in context.annotations if mask_sources else []:
        root, _, relative_path = f"/{annotation.source}".rpartition("/Annotations/")
        path = posixpath.join(root.lstrip("/"), CLASS_DIRECTORY, f"{posixpath.splitext(relative_path)[0]}.png")
        if path not in mask_sources:
            continue
        with context.collect_errors(path):
            mask_sidecar = _parse_mask(context, path, mask_sources[path])
            if annotation.size and all(annotation.size) and mask_sidecar.size != annotation.size:
                raise LabelFileError(
                    f"the mask size is {mask_sidecar.size}, but {annotation.source} declares {annotation.size}"
                )
            _merge_masks_into_boxes(annotation.shapes, mask_sidecar.shapes)


def _find_cvat_masks(context: ReaderContext) -> dict[str, _MaskSource]:
    mask_sources = {}
    for path in context.directory.list_files(".txt"):
        if posixpath.basename(path) != LABEL_MAP_FILE:
            continue
        root = get_parent_directory(path)
        class_directory = posixpath.join(root, CLASS_DIRECTORY)
        if not os.path.isdir(context.directory.get_absolute_path(class_directory)):
            continue
        with context.collect_errors(path):
            colors = _read_label_map(context, path)
            for name in DirectoryIndex(context.directory.root / class_directory).list_files(".png"):
                instance_file = posixpath.join(root, _INSTANCE_DIRECTORY, name)
                has_instances = os.path.isfile(context.directory.get_absolute_path(instance_file))
                mask_sources[f"{class_directory}/{name}"] = _MaskSource(
                    colors, instance_file if has_instances else None
                )
    return mask_sources


def _read_label_map(context: ReaderContext, path: str) -> ColorMap:
    """Parse lines of the form `label:R,G,B:parts:actions`."""
    entries = []
    for line_number, line in enumerate(context.read_text(path).splitlines(), 1):
        if line.strip() and not line.startswith("#"):
            with translate_parse_errors(line_number):
                name, color, _, _ = line.rsplit(":", 3)
                entries.append((name, _pack_color(*map(int, color.split(",")))))
    return _build_color_map(context, entries)


def _read_json_color_map(context: ReaderContext, path: str) -> ColorMap:
    """Parse `colors`, whose values are a gray level or an RGB triple."""
    entries = []
    with translate_parse_errors("colors"):
        for name, color in load_json(context, path)["colors"].items():
            channels = color if isinstance(color, list) else [color] * 3
            entries.append((name, _pack_color(*map(int, channels))))
    return _build_color_map(context, entries)


def _build_color_map(context: ReaderContext, entries: list[tuple[str, int]]) -> ColorMap:
    colors: ColorMap = {}
    for declared_name, color in entries:
        name = "" if declared_name.strip() in _BACKGROUND_NAMES else normalize_class_name(declared_name)
        if colors.setdefault(color, name) != name:
            raise LabelFileError(
                f"two classes have the same color, {colors[color] or 'the background'!r} and {declared_name!r}"
            )
    context.declare_classes(name for name in colors.values() if name)
    return {0: "", _pack_color(*_VOC_BORDER_COLOR): ""} | colors


def _pack_color(red: int, green: int, blue: int) -> int:
    return red | green << 8 | blue << 16


def _read_packed_pixels(context: ReaderContext, path: str) -> np.ndarray:
    context.opened_files.add(path)
    try:
        with open_image(context.directory.get_absolute_path(path)) as image:
            return np.asarray(image.convert("RGB").convert("RGBX")).view("<u4")[..., 0] & 0xFFFFFF
    except UserError as error:
        raise LabelFileError(str(error)) from None


def _parse_mask(context: ReaderContext, path: str, mask_source: _MaskSource) -> Sidecar:
    class_mask = _read_packed_pixels(context, path)
    instance_mask = (
        None if mask_source.instance_file is None else _read_packed_pixels(context, mask_source.instance_file)
    )
    if instance_mask is not None and instance_mask.shape != class_mask.shape:
        raise LabelFileError(
            f"the mask shape is {class_mask.shape}, but that of {mask_source.instance_file} is {instance_mask.shape}"
        )
    shapes: list[RawShape] = []
    for color in _find_unique_values(class_mask):
        if color not in mask_source.colors:
            red, green, blue = color.to_bytes(3, "little")
            raise LabelFileError(
                f"a color is not in the color map: {red},{green},{blue}; was the mask resized or re-saved?"
            )
        name = mask_source.colors[color]
        if name:
            for pixels, origin in _extract_instances(class_mask == color, instance_mask):
                shapes.append(masks.convert_mask_to_shape(name, pixels, f"object {len(shapes) + 1}", origin))
    height, width = class_mask.shape
    return Sidecar(shapes, (width, height))


def _find_unique_values(pixels: np.ndarray) -> list[int]:
    """Sort only the first pixel of each run, which is much faster than sorting every pixel."""
    flat = pixels.ravel()
    return np.unique(np.append(flat[1:][flat[1:] != flat[:-1]], flat[:1])).tolist()


def _extract_instances(
    foreground: np.ndarray, instance_mask: np.ndarray | None
) -> Iterator[tuple[np.ndarray, tuple[int, int]]]:
    """Yield each instance's cropped mask and origin. Without `instance_mask`, use connected components."""
    from scipy import ndimage

    if instance_mask is None:
        instance_ids, _ = ndimage.label(foreground, np.ones((3, 3)))
    else:
        colors = instance_mask[foreground]
        instance_ids = np.zeros(foreground.shape, np.int32)
        instance_ids[foreground] = np.searchsorted(_find_unique_values(colors), colors) + 1
    for instance_id, (rows, columns) in enumerate(ndimage.find_objects(instance_ids), 1):
        yield instance_ids[rows, columns] == instance_id, (columns.start, rows.start)


def _merge_masks_into_boxes(shapes: list[RawShape], mask_shapes: list[RawShape]) -> None:
    """Append `mask_shapes` to `shapes`. An instance that has both a box and a mask keeps that box, with the mask."""
    boxes = np.reshape([shape.box for shape in shapes], (-1, 4))
    names = np.array([shape.name for shape in shapes], object)
    for mask_shape in mask_shapes:
        ious = compute_pairwise_iou(np.array([mask_shape.box]), boxes)[0] * (names == mask_shape.name)
        if ious.max(initial=0) < _MIN_DUPLICATE_IOU:
            shapes.append(mask_shape)
        elif shapes[index := ious.argmax()].polygons is None:
            shapes[index] = shapes[index]._replace(polygons=mask_shape.polygons)
