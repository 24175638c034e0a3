"""Networks whose masks are the red regions of their input, and helpers to compare polygons with those regions."""

import cv2
import numpy as np

from sa_yolo.core.letterbox import Letterbox
from sa_yolo.core.metadata import ModelMetadata
from sa_yolo.core.polygons import fill_polygons
from sa_yolo.inference.engine import HostEngine
from sa_yolo.inference.predictor import Predictor

IMAGE_SIZE = 128
_ANCHOR_COUNT = 16


def paint_region(mask):
    return (mask[..., None] * np.uint8([255, 0, 0])).astype(np.uint8)


def create_ring_mask(width, height):
    """Return an off-centre ellipse with an off-centre hole, which no mirroring maps to itself."""
    y, x = (np.mgrid[:height, :width] + 0.5) / np.array([height, width])[:, None, None]
    return (np.hypot(x - 0.4, y - 0.55) < 0.33) & (np.hypot(x - 0.5, y - 0.5) > 0.12)


def run_region_network(inputs, joins_parts=False):
    """Detect each connected red region as class 0 with a score of 0.9, or all of them as one if `joins_parts`."""
    boxes = np.zeros((len(inputs), _ANCHOR_COUNT, 4), np.float32)
    scores = np.zeros((len(inputs), _ANCHOR_COUNT, 2), np.float32)
    prototypes = np.zeros((len(inputs), inputs.shape[1] // 4, inputs.shape[2] // 4, _ANCHOR_COUNT), np.float32)
    for row, image in enumerate(inputs):
        is_red = (image[..., 0] > 127).astype(np.uint8)
        components = is_red if joins_parts else cv2.connectedComponents(is_red)[1]
        for index in range(components.max()):
            region = components == index + 1
            x, y, width, height = cv2.boundingRect(region.astype(np.uint8))
            boxes[row, index], scores[row, index, 0] = (x, y, x + width, y + height), 0.9
            coverage = cv2.resize(region.astype(np.float32), None, fx=0.25, fy=0.25, interpolation=cv2.INTER_AREA)
            prototypes[row, ..., index] = 10 * coverage - 5
    return boxes, scores, np.tile(np.eye(_ANCHOR_COUNT, dtype=np.float32), (len(inputs), 1, 1)), prototypes


class OracleRuntime:
    batch_size = 4
    overlaps_batches = False
    device_line = "Using an oracle."

    def __init__(self, network=run_region_network, **metadata):
        self.engine = HostEngine(network)
        self.metadata = ModelMetadata({"masks": True}, ["oil", "rust"], IMAGE_SIZE, padding="tight", **metadata)


def detect_regions(mask, network=run_region_network, padding="tight", **options):
    predictor = Predictor(network, 4, 0.25, **options)
    letterbox = Letterbox(*mask.shape[::-1], IMAGE_SIZE, padding)
    return predictor([predictor.prepare_array(letterbox, paint_region(mask))])[0]


def compute_mask_iou(rings, mask):
    filled = fill_polygons(rings, *mask.shape[::-1])
    return (filled & mask).sum() / (filled | mask).sum()
