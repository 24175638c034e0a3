"""Apply the user's albumentations transforms to an image and its instances."""

import copy
import os
import threading
import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import cv2
import numpy as np

from sa_yolo.core.boxes import compute_areas
from sa_yolo.core.errors import UserError
from sa_yolo.core.instances import Instances
from sa_yolo.core.polygons import clip_polygons, fill_polygons, project_polygons, trace_polygons
from sa_yolo.data.loading import geometry

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # otherwise importing it contacts PyPI
import albumentations

# These return pixels that are not 8-bit, or call code or open files that the config names.
_UNSUPPORTED_TRANSFORMS = ("Normalize", "ToFloat", "FromFloat", "ToTensorV2", "Lambda", "TextImage")
_SHAPE_PRESERVING_TRANSFORMS = (
    albumentations.ImageOnlyTransform,
    albumentations.HorizontalFlip,
    albumentations.VerticalFlip,
    albumentations.Affine,
    albumentations.Rotate,
)
# albumentations has no polygon support. It transforms these keypoints, and a homography is fitted to them.
_PROBES = np.array([(x, y) for x in (0.1, 0.37, 0.63, 0.9) for y in (0.1, 0.37, 0.63, 0.9)], np.float32)
_MAX_PROBE_ERROR = 0.5  # px


class TransformPipeline:
    """A list of albumentations transforms, each given as a dict of its `name` and its arguments.

    Example:
        >>> TransformPipeline([{"name": "RandomRotate90", "p": 0.5}]).keeps_shape
        False
    """

    def __init__(self, entries: Sequence[dict[str, Any]]) -> None:
        self._entries = entries
        steps = [_build_transform(entry) for entry in entries]
        self.keeps_shape = all(map(_preserves_shape, steps))
        self._is_spatial = not all(isinstance(step, albumentations.ImageOnlyTransform) for step in steps)
        if self._is_spatial:
            boxes = albumentations.BboxParams(
                "pascal_voc", ["labels", "rows"], min_visibility=geometry.MIN_VISIBLE_FRACTION, clip=True
            )
            probes = albumentations.KeypointParams("xy", remove_invisible=False)
            self._pipeline = albumentations.Compose(steps, boxes, probes)
        else:
            self._pipeline = albumentations.Compose(steps)
        self._pipelines_by_thread: dict[int, albumentations.Compose] = {}

    def __call__(
        self, pixels: np.ndarray, instances: Instances, rng: np.random.Generator
    ) -> tuple[np.ndarray, Instances]:
        """Return the transformed pixels at their original size, and the instances."""
        if not self._pipeline.transforms:
            return pixels, instances
        # albumentations has its own generators, which would repeat in every worker and epoch.
        pipeline = self._get_thread_pipeline()
        seed = int(rng.integers(2**31))
        pipeline.set_random_seed(seed)
        if not self._is_spatial:
            return pipeline(image=pixels)["image"], instances

        transformed, instances = self._apply_spatial(pixels, instances, seed)
        if transformed.shape == pixels.shape:
            return transformed, instances
        size = pixels.shape[1::-1]
        scale = np.array(size, np.float32) / np.array(transformed.shape[1::-1], np.float32)
        return cv2.resize(transformed, size), geometry.transform_instances(instances, scale)

    def validate_input_size(self, width: int, height: int) -> None:
        """Run every transform on one image, so that an error such as an oversized crop occurs before training."""
        pixels = np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)
        instances = Instances(
            np.array([[width / 4, height / 4, width / 2, height / 2]], np.float32), np.zeros(1, np.int64)
        )
        forced_entries = [entry | {"p": 1} for entry in self._entries if entry.get("p") != 0]
        try:
            TransformPipeline(forced_entries)(pixels, instances, np.random.default_rng(0))
        except Exception as error:  # albumentations' errors share no base class
            names = ", ".join(str(entry["name"]) for entry in forced_entries)
            raise UserError(
                f"data.augmentation.transforms ({names}) fail on an image of {width}x{height} px: "
                f"{_format_error(error)}. Change the transform, or --data.image_size."
            ) from None

    def _get_thread_pipeline(self) -> albumentations.Compose:
        """A pipeline stores its generators and the parameters of the current call, so threads cannot share one."""
        thread_id = threading.get_ident()
        if thread_id not in self._pipelines_by_thread:
            self._pipelines_by_thread[thread_id] = copy.deepcopy(self._pipeline)
        return self._pipelines_by_thread[thread_id]

    def _apply_spatial(self, pixels: np.ndarray, instances: Instances, seed: int) -> tuple[np.ndarray, Instances]:
        # Ignored regions bypass albumentations, whose crops would target them and whose filter would drop them.
        foreground = instances.select(~instances.ignored)
        regions = instances.select(instances.ignored)
        has_only_boxes = not len(regions) and not foreground.has_polygons.any()
        probes = _PROBES[:0] if has_only_boxes else _PROBES * pixels.shape[1::-1]
        pipeline = self._get_thread_pipeline()
        apply_pipeline = partial(
            pipeline,
            image=pixels,
            bboxes=foreground.boxes,
            labels=foreground.labels,
            rows=np.arange(len(foreground)),
            keypoints=probes - 0.5,  # it measures points from pixel centres, and boxes from pixel corners
        )
        result = apply_pipeline()
        boxes = np.array(result["bboxes"], np.float32).reshape(-1, 4)
        rows = np.asarray(result["rows"], np.int64)
        sources = foreground.select(rows)
        if has_only_boxes:
            return result["image"], Instances(boxes, sources.labels)

        size = result["image"].shape[1::-1]
        matrix = _fit_homography(probes, np.asarray(result["keypoints"]) + 0.5)
        if matrix is not None:
            transformed = _project_instances(boxes, sources, matrix, size)
        else:
            transformed = Instances(boxes, sources.labels)
            if sources.has_masks.any():  # the same seed repeats the distortion, now on a map of instance indices
                pipeline.set_random_seed(seed)
                index_map = apply_pipeline(mask=_create_index_map(foreground, *pixels.shape[1::-1]))["mask"]
                for index in np.flatnonzero(sources.has_masks):
                    transformed.polygons[index] = trace_polygons(index_map == rows[index] + 1) or None
        return result["image"], Instances.concatenate([transformed, _project_regions(regions, matrix, size)])


def _fit_homography(before: np.ndarray, after: np.ndarray) -> np.ndarray | None:
    """Return None if no homography fits, as after an elastic distortion, a grid shuffle or a reflected border."""
    if after.shape != before.shape:
        return None
    matrix, _ = cv2.findHomography(before, after)
    if matrix is None or np.abs(geometry.project_points(before, matrix) - after).max() > _MAX_PROBE_ERROR:
        return None
    return matrix


def _project_instances(boxes: np.ndarray, sources: Instances, matrix: np.ndarray, size: tuple[int, int]) -> Instances:
    """Project the polygons of `sources`, and shrink albumentations' `boxes` to them."""
    instances = Instances(boxes, sources.labels, oriented=sources.oriented)
    keep = np.ones(len(boxes), bool)
    for row in np.flatnonzero(sources.has_polygons):
        rings, source_box = sources.polygons[row], sources.boxes[row]
        tight = geometry.project_box(source_box, rings, matrix, size)
        # Only albumentations' box excludes what one transform cropped and a later one brought back into view.
        boxes[row] = tight.reshape(2, 2).clip(boxes[row, :2], boxes[row, 2:]).ravel()
        keep[row] = geometry.is_learnable(boxes[row, None])[0]
        # After a rotation, the box no longer cuts off what a mosaic or a tile had cropped.
        instances.polygons[row] = project_polygons(clip_polygons(rings, source_box), matrix) or None
    return instances.select(keep)


def _create_index_map(instances: Instances, width: int, height: int) -> np.ndarray:
    """Return each pixel's 1-based instance index, or 0. Where polygons overlap, the smaller instance is on top."""
    index_map = np.zeros((height, width), np.float32)
    for row in np.argsort(-compute_areas(instances.boxes)):
        if (rings := instances.polygons[row]) is not None:
            index_map[fill_polygons(clip_polygons(rings, instances.boxes[row]), width, height)] = row + 1
    return index_map


def _project_regions(regions: Instances, matrix: np.ndarray | None, size: tuple[int, int]) -> Instances:
    """Project ignored regions. Without a homography their location is unknown, so they cover the whole image."""
    boxes = np.tile(np.array([0, 0, *size], np.float32), (len(regions), 1))
    if matrix is not None:
        for row, polygon in enumerate(regions.polygons):
            boxes[row] = geometry.project_box(regions.boxes[row], polygon, matrix, size)
    return replace(regions, boxes=boxes, polygons=np.full(len(regions), None)).select(compute_areas(boxes) > 0)


def _preserves_shape(transform: albumentations.BasicTransform) -> bool:
    resizes = getattr(transform, "fit_output", False) or getattr(transform, "crop_border", False)
    return isinstance(transform, _SHAPE_PRESERVING_TRANSFORMS) and not resizes


def _build_transform(entry: dict[str, Any]) -> albumentations.BasicTransform:
    arguments = dict(entry)
    name = str(arguments.pop("name", None))
    transform_class = getattr(albumentations, name, None)
    is_transform = isinstance(transform_class, type) and issubclass(transform_class, albumentations.BasicTransform)
    if transform_class is None or not is_transform or name in _UNSUPPORTED_TRANSFORMS:
        raise UserError(f"data.augmentation.transforms: {name!r} is not a usable albumentations transform.")
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "Argument.*not valid")  # otherwise a misspelt argument is ignored
            return transform_class(**arguments)
    except (TypeError, ValueError, NotImplementedError, UserWarning) as error:
        raise UserError(f"data.augmentation.transforms: {name}: {_format_error(error)}") from None


def _format_error(error: Exception) -> str:
    return " ".join(str(error).split()).rstrip(".") or type(error).__name__
