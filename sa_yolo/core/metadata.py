"""The metadata stored with a model's weights, in both checkpoints and exports."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, get_args

import numpy as np

from sa_yolo.core.boxes import DUPLICATE_IOU, MAX_DETECTIONS, NMS_IOU
from sa_yolo.core.errors import UserError
from sa_yolo.core.letterbox import PADDING_VALUE, Letterbox, Padding

FORMAT_VERSION = 4
METADATA_KEY = "sa_yolo"
DEFAULT_CONFIDENCE = 0.25
# High-bit-depth images are normalized between these percentiles of their pixel values.
NORMALIZATION_PERCENTILES = (0.1, 99.9)
# A model is reported as unreliable below this val mAP50, or below this val recall of defects.
MIN_VAL_MAP50 = 0.25
MIN_VAL_RECALL = 0.25

# One threshold for all classes, thresholds by class name (under the key None, for all others), or the model's own.
Confidence = float | Mapping[str, float] | Mapping[str | None, float] | None


class ClassThreshold(NamedTuple):
    """A class's confidence threshold, and how it was fitted. The field names are stored keys."""

    threshold: float
    recall: float | None = None  # the target recall; None means the default F2 rule
    val_boxes: int | None = None  # the ground truth boxes in val; None if the threshold was never fitted
    val_found: int = 0  # the true positives in val at this threshold


def to_threshold_array(class_thresholds: Iterable[ClassThreshold]) -> np.ndarray:
    """Return the (classes,) array of threshold values."""
    return np.array([class_threshold.threshold for class_threshold in class_thresholds])


@dataclass(frozen=True)
class ModelMetadata:
    """The architecture, classes, preprocessing, thresholds and provenance of a model."""

    spec: dict[str, Any]  # the fields of a ModelSpec
    class_names: list[str]
    image_size: int
    confidence: float = DEFAULT_CONFIDENCE  # after training, the threshold with the best F1 on val
    export: dict[str, Any] = field(default_factory=dict)  # an export's batch size, precision and model statistics
    padding: Padding = "square"
    tile_size: int | None = None  # in the original image's pixels, if the model was trained on tiles
    fitted_thresholds: tuple[ClassThreshold, ...] = ()
    seen: dict[str, Any] = field(default_factory=dict)  # provenance: perceptual hashes of the images used, by role
    pretrained: list[dict[str, str]] = field(default_factory=list)  # the source, hash and licence of each weight file
    familiarity: dict[str, Any] = field(default_factory=dict)  # the OOD profile of the training images
    equipment: list[str] = field(default_factory=list)  # the classes that are not defects
    second_look: bool = False  # whether to use test-time augmentation (TTA), as when the thresholds were fitted
    val_map50: float | None = None  # when the thresholds were fitted; None if unknown
    box_only_classes: list[str] = field(default_factory=list)  # of a model with masks: those trained without polygons
    single_pass_thresholds: tuple[ClassThreshold, ...] = ()  # of a model with TTA: those that were fitted without it

    @property
    def has_masks(self) -> bool:
        return bool(self.spec.get("masks"))

    @property
    def class_thresholds(self) -> tuple[ClassThreshold, ...]:
        """Each class's threshold. Without fitted thresholds, every class uses `confidence`."""
        return self.fitted_thresholds or (ClassThreshold(self.confidence),) * len(self.class_names)

    def get_class_thresholds(self, uses_tta: bool) -> tuple[ClassThreshold, ...]:
        """Return each class's threshold for a run with or without TTA."""
        return self.class_thresholds if uses_tta else self.single_pass_thresholds or self.class_thresholds

    @property
    def lacks_single_pass_thresholds(self) -> bool:
        """Whether it has thresholds only for TTA, as a model with TTA had before format version 4."""
        return self.second_look and not self.single_pass_thresholds

    def parse_threshold_overrides(self, conf: Confidence) -> dict[str, float]:
        """Validate the `conf` argument, and return the thresholds that it sets, by class name."""
        thresholds: dict[Any, Any] = dict(conf.items()) if isinstance(conf, Mapping) else {None: conf}
        if (default_threshold := thresholds.pop(None, None)) is not None:
            thresholds = dict.fromkeys(self.class_names, default_threshold) | thresholds
        for name, threshold in thresholds.items():
            if name not in self.class_names:
                raise UserError(f"conf names {name!r}, but the model's classes are {', '.join(self.class_names)}.")
            if not 0 <= threshold <= 1:
                raise UserError(f"conf must be a score from 0 to 1, got {threshold}.")
        return thresholds

    def resolve_tile_size(self, tile: bool | None, tile_size: int | None) -> int | None:
        """Resolve the `tile` and `tile_size` arguments against the model's default. None means no tiling."""
        if tile is False and tile_size is not None:
            raise UserError(f"tile_size={tile_size} has no meaning without tiles (tile=False). Omit one of the two.")
        if tile_size is not None or tile is False:
            return tile_size
        return self.tile_size or (self.image_size if tile else None)

    def get_tiling_warning(self, tile_size: int | None) -> str | None:
        """Return a warning if `tile_size` differs from the one at which the thresholds were fitted, or else None."""
        if tile_size == self.tile_size:
            return None
        flags = f"--tile-size {tile_size}" if tile_size else "--no-tile"
        return (
            f"The model's thresholds were fitted {_describe_tiling(self.tile_size)}, but it now runs "
            f"{_describe_tiling(tile_size)}, so it may give more false alarms or miss more. "
            f"Fit them again with `sa-yolo calibrate` and {flags}."
        )

    def get_accuracy_warning(self) -> str | None:
        """Return a warning if the model's val results were too poor for its detections to be trusted, or else None."""
        defects = [
            class_threshold
            for name, class_threshold in zip(self.class_names, self.class_thresholds, strict=True)
            if name not in self.equipment
        ]
        box_count = sum(class_threshold.val_boxes or 0 for class_threshold in defects)
        true_positive_count = sum(class_threshold.val_found for class_threshold in defects)
        if self.val_map50 is not None and self.val_map50 < MIN_VAL_MAP50:
            evidence = f"its val mAP50 is {self.val_map50:.2f}"
        elif true_positive_count < MIN_VAL_RECALL * box_count:
            evidence = f"it detects only {true_positive_count} of the {box_count} defects in val"
        else:
            return None
        has_native_backbone = self.spec.get("backbone", "own") == "own"
        return (
            f"This model is unreliable: {evidence}. Expect false positives and missed defects. "
            f"Train it for longer or on more images{', or with `--config best`' if has_native_backbone else ''}."
        )

    def create_letterbox(self, width: int, height: int) -> Letterbox:
        """Return this model's letterbox for an image of `width` by `height` pixels."""
        return Letterbox(width, height, self.image_size, self.padding)

    def as_dict(self) -> dict[str, Any]:
        """Return the stored form. It includes the fixed NMS and preprocessing constants, for third-party runtimes."""
        single_pass_thresholds = self.single_pass_thresholds if self.second_look else self.class_thresholds
        return {
            "format_version": FORMAT_VERSION,
            "spec": self.spec,
            "class_names": list(self.class_names),
            "confidence": self.confidence,
            "alarms": [class_threshold._asdict() for class_threshold in self.fitted_thresholds],
            "single_pass_alarms": [class_threshold._asdict() for class_threshold in single_pass_thresholds],
            "tile_size": self.tile_size,
            "second_look": self.second_look,
            "nms": {"iou": NMS_IOU, "duplicate_iou": DUPLICATE_IOU, "max_detections": MAX_DETECTIONS},
            "preprocessing": {
                "image_size": self.image_size,
                "padding": self.padding,
                "padding_grey": PADDING_VALUE,
                "deep_pixel_percentiles": list(NORMALIZATION_PERCENTILES),
            },
            "export": self.export,
            "seen": self.seen,
            "pretrained": self.pretrained,
            "familiarity": self.familiarity,
            "equipment": list(self.equipment),
            "val_map50": self.val_map50,
            "box_only_classes": list(self.box_only_classes),
        }

    @classmethod
    def from_dict(cls, stored: Any, path: Path) -> "ModelMetadata":
        """Parse the stored form of any format version. `path` names the model file in errors."""
        try:
            if stored["format_version"] > FORMAT_VERSION:
                raise UserError(f"{path} has format version {stored['format_version']}, from a later sa_yolo. Upgrade.")
            stored = _migrate_metadata(stored)
            uses_tta = bool(stored.get("second_look"))
            metadata = cls(
                spec=dict(stored["spec"]),
                class_names=[str(name) for name in stored["class_names"]],
                image_size=int(stored["preprocessing"]["image_size"]),
                confidence=float(stored["confidence"]),
                export=stored["export"],
                padding=stored["preprocessing"]["padding"],
                tile_size=stored["tile_size"],
                fitted_thresholds=_parse_thresholds(stored["alarms"]),
                seen=stored["seen"],
                pretrained=stored["pretrained"],
                familiarity=stored["familiarity"],
                equipment=list(stored.get("equipment", [])),
                second_look=uses_tta,
                val_map50=stored.get("val_map50"),
                box_only_classes=list(stored["box_only_classes"]),
                single_pass_thresholds=_parse_thresholds(stored["single_pass_alarms"]) if uses_tta else (),
            )
        except (LookupError, TypeError):
            raise create_invalid_model_error(path) from None
        threshold_counts = {len(metadata.get_class_thresholds(with_tta)) for with_tta in (True, False)}
        if metadata.padding not in get_args(Padding) or threshold_counts != {len(metadata.class_names)}:
            raise create_invalid_model_error(path)
        return metadata


def _parse_thresholds(stored: list[dict[str, Any]]) -> tuple[ClassThreshold, ...]:
    return tuple(ClassThreshold(**class_threshold) for class_threshold in stored)


def _describe_tiling(tile_size: int | None) -> str:
    return f"with tiles of {tile_size} px" if tile_size else "without tiles"


def parse_metadata(text: str, path: Path) -> ModelMetadata:
    """Parse the JSON metadata of the export at `path`."""
    try:
        return ModelMetadata.from_dict(json.loads(text), path)
    except json.JSONDecodeError:
        raise create_invalid_model_error(path) from None


def _migrate_metadata(stored: dict[str, Any]) -> dict[str, Any]:
    """Add the keys of later format versions, with values that preserve the older file's behaviour."""
    if stored["format_version"] < 2:
        stored = {"alarms": [], "tile_size": None, "export": {}} | stored
    if stored["format_version"] < 3:
        stored = {"seen": {}, "pretrained": [], "familiarity": {}} | stored
    if stored["format_version"] < 4:
        stored = {"box_only_classes": [], "single_pass_alarms": []} | stored
    return stored


def create_invalid_model_error(path: Path) -> UserError:
    remedy = "Convert Ultralytics weights with `sa-yolo import`" if path.suffix == ".pt" else "Give a run's best.ckpt"
    return UserError(f"{path} is not an sa_yolo checkpoint or export, or is damaged. {remedy}.")
