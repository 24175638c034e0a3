"""Load each image's scene from the register or the cache of `predict`, and extract from pixels only what they lack."""

from collections.abc import Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import batched
from pathlib import Path

import numpy as np

from sa_yolo.core.errors import UserError
from sa_yolo.inspection.registration.features import get_feature_side
from sa_yolo.inspection.registration.patches import Patch, decode_patch
from sa_yolo.inspection.registration.scene import Scene, compute_required_side, deserialize_scene, extract_scene
from sa_yolo.inspection.registration.scene_cache import SceneKey, read_cached_scenes
from sa_yolo.inspection.survey import Observation, SurveyImage
from sa_yolo.storage.review_records import Box
from sa_yolo.system.process import count_usable_cores

_MAX_THREADS = 8
_BATCH_SIZE = 64


class SceneLoader:
    """Keeps the scenes that it has loaded, at about 35 kB each. Images with identical pixels share one.

    Args:
        result_directories: The output directories of `predict`, whose caches are read.
    """

    def __init__(self, result_directories: Sequence[Path] = ()) -> None:
        self._result_directories = result_directories
        self._scenes: dict[Hashable, Scene] = {}

    def iterate_scenes(self, images: Sequence[SurveyImage]) -> Iterator[Scene | None]:
        """Yield each image's scene, or None if it is unreadable. Its `features` may be None."""
        with ThreadPoolExecutor(min(count_usable_cores(), _MAX_THREADS)) as pool:
            for batch in batched(images, _BATCH_SIZE):
                self._read_stored_scenes(batch)
                list(pool.map(self._complete_scene, [image for image in batch if not self._is_complete(image)]))
                yield from map(self._get_scene, batch)

    def load_scene(self, image: SurveyImage) -> Scene | None:
        """Return the scene, with its features unless the pixels have become unavailable. It is thread-safe."""
        if not self._is_complete(image):
            self._read_stored_scenes([image])
            self._complete_scene(image)
        scene = self._get_scene(image)
        if scene and scene.features is None:
            pixels = read_pixels(image, get_feature_side(image.width, image.height))
            if pixels is not None:
                scene.add_features(pixels)
        return scene

    def get_patch(self, observation: Observation) -> Patch | None:
        """Return the patch of an observation whose image's scene is loaded."""
        scene = self._get_scene(observation.image)
        jpeg = scene.patches.get(observation.corrected_box) if scene else None
        return decode_patch(jpeg, observation.corrected_box) if jpeg else None

    def _get_scene(self, image: SurveyImage) -> Scene | None:
        return self._scenes.get(get_content_key(image))

    def _is_complete(self, image: SurveyImage) -> bool:
        return self._get_scene(image) is not None and not self._list_missing_boxes(image)

    def _list_missing_boxes(self, image: SurveyImage) -> list[Box]:
        scene = self._get_scene(image)
        boxes = [observation.corrected_box for observation in image.observations]
        return [box for box in boxes if scene is None or box not in scene.patches]

    def _add_scene(self, image: SurveyImage, scene: Scene) -> None:
        self._scenes.setdefault(get_content_key(image), scene).patches.update(scene.patches)

    def _read_stored_scenes(self, images: Sequence[SurveyImage]) -> None:
        images = [image for image in images if not self._is_complete(image)]
        keys = {image: (image.content_id, image.page) for image in images if image.content_id and image.frame is None}
        cached: dict[SceneKey, bytes] = {}
        for directory in self._result_directories:
            if missing_keys := [key for key in keys.values() if key not in cached]:
                cached |= read_cached_scenes(directory, missing_keys)
        for image in images:
            content = (image.stored_scene and image.stored_scene()) or (image in keys and cached.get(keys[image]))
            if content and (scene := deserialize_scene(content, image.width, image.height)):
                self._add_scene(image, scene)

    def _complete_scene(self, image: SurveyImage) -> None:
        """Extract the missing patches, or the whole scene, from the image's pixels."""
        if self._is_complete(image):
            return
        boxes = self._list_missing_boxes(image)
        pixels = read_pixels(image, compute_required_side(image.width, image.height, boxes))
        if pixels is not None:
            scene = extract_scene(pixels, image.width, image.height, boxes)
            if self._get_scene(image) is None:
                scene.add_features(pixels)
            self._add_scene(image, scene)


def get_content_key(image: SurveyImage) -> Hashable:
    """Return a key that is equal for images with identical pixels."""
    identity = image.content_id or image.file
    return (identity, image.page, image.frame, image.width, image.height) if identity else image


def read_pixels(image: SurveyImage, long_side: int) -> np.ndarray | None:
    """Return the image's RGB pixels, or None if they are unavailable. Its boxes then stay unmerged."""
    if image.has_pixels:
        with suppress(UserError, OSError):
            return image.load_pixels(long_side)
    return None
