"""Extract the scenes that association needs from the pixels that inference has decoded, and cache them."""

from contextlib import closing, suppress
from functools import partial
from pathlib import Path

import cv2
import numpy as np

from sa_yolo.core.errors import UserError
from sa_yolo.inference.background_writer import BackgroundWriter
from sa_yolo.inference.prediction import Prediction
from sa_yolo.inspection.registration.features import downscale_image, get_feature_side
from sa_yolo.inspection.registration.scene import THUMBNAIL_SIDE, compute_required_side, extract_scene
from sa_yolo.inspection.registration.scene_cache import SceneCacheWriter
from sa_yolo.inspection.registration.thumbnails import SignatureIndex, compute_signature

_MIN_DUPLICATE_CORRELATION = 0.95
_MAX_PATCH_UPSCALE = 2  # an image is decoded again only if its patches would lack more detail than this


class SceneRecorder:
    """Caches the scene of each still image that has detections, on background threads."""

    def __init__(self, directory: Path) -> None:
        self._cache = SceneCacheWriter(directory)
        self._writer = BackgroundWriter()
        self._signatures = SignatureIndex[None]()

    def add_prediction(self, prediction: Prediction) -> None:
        pixels = prediction.input_pixels if prediction.pixels is None else prediction.pixels
        is_needed = len(prediction) and prediction.content_id and prediction.frame is None
        if pixels is None or not is_needed or self._cache.is_full:
            return
        # A near-duplicate of an earlier image is aligned by its thumbnail, so it needs no features.
        step = max(1, max(pixels.shape) // THUMBNAIL_SIDE // 2)
        signature = compute_signature(cv2.cvtColor(pixels[::step, ::step], cv2.COLOR_RGB2GRAY))
        needs_features = not self._signatures.find_similar_items(signature, _MIN_DUPLICATE_CORRELATION)
        if needs_features:
            self._signatures.add_item(signature, None)
        self._writer.submit_task(partial(self._record_scene, prediction, pixels, needs_features), pixels.size // 3)

    def close(self) -> None:
        with closing(self._cache):
            self._writer.close()

    def _record_scene(self, prediction: Prediction, pixels: np.ndarray, needs_features: bool) -> None:
        width, height = prediction.width, prediction.height
        boxes = [tuple(entry["xyxy"]) for entry in prediction.to_json_entries(prediction.class_names)]
        required_side = compute_required_side(width, height, boxes)
        with suppress(UserError):  # the file has become unreadable, which the report states
            if max(pixels.shape) < max(get_feature_side(width, height), required_side / _MAX_PATCH_UPSCALE):
                pixels = prediction.image(required_side)
            pixels = downscale_image(pixels, max(width, height))  # the network's input may be upscaled
            scene = extract_scene(pixels, width, height, boxes)
            if needs_features:
                scene.add_features(pixels)
            self._cache.add_scene(str(prediction.content_id), prediction.page, scene.serialize())
