from dataclasses import replace

import numpy as np
import pytest

from sa_yolo.core.errors import UserError
from sa_yolo.core.metadata import ClassThreshold, ModelMetadata
from sa_yolo.inference.predictor import Predictor

METADATA = ModelMetadata(
    {}, ["a", "b"], 64, tile_size=128, fitted_thresholds=(ClassThreshold(0.2), ClassThreshold(0.6)), second_look=True
)


def run_network(inputs):
    """Return one candidate per input, which scores 0.4 for both classes."""
    return np.tile(np.float32([16, 16, 48, 48]), (len(inputs), 1, 1)), np.full((len(inputs), 1, 2), 0.4, np.float32)


@pytest.mark.parametrize(("thresholds", "expected_labels"), [(None, [0]), (0.0, [0, 1]), (np.array([0.5, 0.3]), [1])])
def test_from_metadata_applies_thresholds(thresholds, expected_labels):
    predictor = Predictor.from_metadata(run_network, METADATA, 2, thresholds, uses_tta=False)
    (detections,) = predictor(
        [predictor.prepare_array(METADATA.create_letterbox(64, 64), np.zeros((64, 64, 3), np.uint8))]
    )
    assert detections.labels.tolist() == expected_labels


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [({}, (128, True)), ({"tile": False}, (None, True)), ({"tile_size": 96, "uses_tta": False}, (96, False))],
)
def test_from_metadata_applies_overrides(overrides, expected):
    predictor = Predictor.from_metadata(run_network, METADATA, 2, **overrides)
    assert (predictor.tile_size, predictor.uses_tta) == expected


def test_from_metadata_tiles_at_image_size_by_default():
    assert Predictor.from_metadata(run_network, replace(METADATA, tile_size=None), 2, tile=True).tile_size == 64


def test_from_metadata_rejects_tile_size_without_tiling():
    with pytest.raises(UserError, match="tile_size=96"):
        Predictor.from_metadata(run_network, METADATA, 2, tile=False, tile_size=96)
