"""Each version of what users store, written out by hand. These must keep passing, unchanged, in every later release."""

import hashlib
from pathlib import Path

import torch

import sa_yolo
from sa_yolo.core.metadata import FORMAT_VERSION, ModelMetadata

CARD_1 = {
    "format_version": 1,
    "spec": {
        "family": "yolo11",
        "scale": "n",
        "attention": "simamws",
        "placement": ["p3", "p4", "p5"],
        "grid": 3,
        "lam": 0.0001,
        "box_loss": "uiou",
        "p2": False,
        "asff": False,
        "deformable": "none",
        "phi": 1.5,
        "sampling": "nearest",
    },
    "class_names": ["leak", "rust"],
    "confidence": 0.4,
    "nms": {"iou": 0.7, "max_detections": 300},
    "preprocessing": {
        "image_size": 416,
        "padding": "square",
        "padding_grey": 114,
        "deep_pixel_percentiles": [0.1, 99.9],
    },
    "export": {},
}


def test_version_1_checkpoint_loads():
    weights = sa_yolo.build_model("sa-yolo11n", 2).state_dict()
    layout = repr(sorted((name, tuple(tensor.shape)) for name, tensor in weights.items()))
    assert hashlib.sha256(layout.encode()).hexdigest()[:16] == "b27df32e65dd9bce", "renamed weights need a migration"
    torch.save(
        {"sa_yolo": CARD_1, "state_dict": {f"network.{name}": value for name, value in weights.items()}}, "a.ckpt"
    )
    detector = sa_yolo.load("a.ckpt")
    assert (detector.class_names, detector.image_size, detector.confidence) == (["leak", "rust"], 416, 0.4)


def preserves_fields(written, stored):
    """Return whether metadata that was read and written again preserves every stored field."""
    if isinstance(stored, dict):
        return all(preserves_fields(written[key], value) for key, value in stored.items() if key != "format_version")
    return written == stored


def test_version_1_metadata_round_trips():
    written = ModelMetadata.from_dict(CARD_1, Path()).as_dict()
    assert preserves_fields(written, CARD_1)
    assert written["format_version"] == FORMAT_VERSION


def test_version_3_tta_thresholds_are_not_stored_for_one_pass():
    alarms = [{"threshold": threshold, "recall": None, "val_boxes": 40, "val_found": 36} for threshold in (0.2, 0.6)]
    stored = CARD_1 | {"format_version": 3, "tile_size": None, "alarms": alarms}
    stored |= {"seen": {}, "pretrained": [], "familiarity": {}}
    for uses_tta, expected in ((True, []), (False, alarms)):
        metadata = ModelMetadata.from_dict(stored | {"second_look": uses_tta}, Path())
        assert preserves_fields(metadata.as_dict(), stored)
        assert metadata.as_dict()["single_pass_alarms"] == expected
        assert [class_threshold.threshold for class_threshold in metadata.get_class_thresholds(False)] == [0.2, 0.6]


def test_version_2_metadata_round_trips():
    alarms = [{"threshold": threshold, "recall": 0.9, "val_boxes": 40, "val_found": 36} for threshold in (0.2, 0.6)]
    stored = CARD_1 | {"format_version": 2, "tile_size": 640, "alarms": alarms}
    stored["preprocessing"] = CARD_1["preprocessing"] | {"padding": "tight"}
    metadata, first = (ModelMetadata.from_dict(content, Path()) for content in (stored, CARD_1))
    assert preserves_fields(metadata.as_dict(), stored)
    assert (metadata.create_letterbox(640, 360).input_size, metadata.resolve_tile_size(None, None)) == ((416, 256), 640)
    assert (first.create_letterbox(640, 360).input_size, first.resolve_tile_size(None, None)) == ((416, 416), None)
    assert [class_threshold.threshold for class_threshold in metadata.class_thresholds + first.class_thresholds] == [
        0.2,
        0.6,
        0.4,
        0.4,
    ]
