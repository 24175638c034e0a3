"""Answer the page's clicks with polygons, from embeddings that are computed ahead on a background thread."""

import asyncio
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Literal, NamedTuple

import numpy as np

from sa_yolo.core.errors import UserError
from sa_yolo.core.polygons import Rings
from sa_yolo.review.dataset import ReviewImage
from sa_yolo.review.images import ReviewImageLoader
from sa_yolo.segmentation.crops import Crop, add_context, clean_polygons, predict_polygons, select_crop
from sa_yolo.segmentation.segmenter import Prompt, SamLoader, Segmenter
from sa_yolo.storage.review_records import Box, ImageKey

MAX_PREFETCH_COUNT = 8
MAX_CACHED_EMBEDDINGS = 16  # of 4 MB each
_TOLERANCE_FRACTION = 0.008  # few enough vertices to edit by hand

_EmbeddingKey = tuple[ImageKey, Crop]


class SegmentTarget(NamedTuple):
    """The part of an image in which prompts are expected: an object's box, or else the visible region."""

    image: ReviewImage
    region: Box
    is_object: bool

    def select_crop(self, prompt: Prompt | None = None) -> Crop:
        """Return a crop that contains the region and `prompt`."""
        corners = np.reshape(add_context(self.region) if self.is_object else self.region, (2, 2))
        crop = select_crop(corners.ravel(), self.image.width, self.image.height)
        if prompt is None:
            return crop
        points = np.vstack([corners, np.reshape(prompt.box or (), (-1, 2)), *(point[:2] for point in prompt.points)])
        points = points.clip(0, (self.image.width, self.image.height))
        if ((crop[:2] <= points) & (points <= crop[2:])).all():
            return crop
        return select_crop([*points.min(0), *points.max(0)], self.image.width, self.image.height)


class SegmentAssistant:
    """Loads the segmenter on first use, and keeps an LRU cache of embeddings. Call it only from the event loop.

    Args:
        loader: Provides the segmenter.
        image_loader: Provides the pixels.
    """

    def __init__(self, loader: SamLoader, image_loader: ReviewImageLoader) -> None:
        self._loader = loader
        self._image_loader = image_loader
        self._executor = ThreadPoolExecutor(1, "segmenter")  # so that every embedding runs after the loading
        self._segmenter: Future[Segmenter] | None = None
        self._embeddings: dict[_EmbeddingKey, Future[Any]] = {}  # least recently used first
        self._prompt_counts: Counter[_EmbeddingKey] = Counter()  # the prompts that wait for each embedding

    def close(self) -> None:
        self._executor.shutdown(wait=False, cancel_futures=True)

    async def start_segmenter(self, allow_download: bool) -> Literal["ready", "not downloaded"]:
        """Load the segmenter, unless that needs a download which is not allowed. After an error it may be retried."""
        self._loader.require_extra()
        if (
            self._segmenter is None
            and not allow_download
            and await asyncio.to_thread(self._loader.find_directory) is None
        ):
            return "not downloaded"
        self._segmenter = self._segmenter or self._executor.submit(self._loader.load_segmenter)
        try:
            await _wait_for_result(self._segmenter)
        except Exception:
            self._segmenter = None
            raise
        return "ready"

    async def prefetch_embeddings(self, targets: Sequence[SegmentTarget]) -> None:
        """Replace the queue with `targets`. Return when the first is encoded, or a later call has dropped it."""
        segmenter = await self._get_segmenter()
        self._cancel_prefetches()
        futures = [self._submit(segmenter, target, target.select_crop()) for target in targets[:MAX_PREFETCH_COUNT]]
        await asyncio.gather(*map(_wait_for_result, futures[:1]), return_exceptions=True)  # a prompt reports errors

    async def predict_polygons(self, target: SegmentTarget, prompt: Prompt) -> Rings:
        """Return the prompted object's region, which may have no rings. A missing embedding is computed first."""
        segmenter = await self._get_segmenter()
        crop = target.select_crop(prompt)
        key = (target.image.key, crop)
        if key not in self._embeddings or not (self._embeddings[key].done() or self._embeddings[key].running()):
            self._cancel_prefetches()
        self._prompt_counts[key] += 1
        try:
            embedding = await _wait_for_result(self._submit(segmenter, target, crop))
        finally:
            self._prompt_counts -= Counter([key])
        rings = await asyncio.to_thread(predict_polygons, segmenter, embedding, crop, prompt)
        return clean_polygons(rings, _TOLERANCE_FRACTION)

    async def _get_segmenter(self) -> Segmenter:
        if self._segmenter is None:
            raise UserError("The segmenter is not loaded. Select the Segment tool again.")
        return await _wait_for_result(self._segmenter)

    def _cancel_prefetches(self) -> None:
        """Drop the embeddings that have not started and that no prompt waits for."""
        for key, future in list(self._embeddings.items()):
            if key not in self._prompt_counts and future.cancel():
                del self._embeddings[key]

    def _submit(self, segmenter: Segmenter, target: SegmentTarget, crop: Crop) -> Future[Any]:
        def encode_crop() -> Any:
            return segmenter.encode_image(crop.slice_pixels(self._image_loader.load_pixels(target.image)))

        key = (target.image.key, crop)
        future = self._embeddings.pop(key, None)
        if future is None or (future.done() and future.exception()):
            future = self._executor.submit(encode_crop)
        self._embeddings[key] = future
        for stale_key in list(self._embeddings)[:-MAX_CACHED_EMBEDDINGS]:
            del self._embeddings[stale_key]
        return future


async def _wait_for_result[Result](future: Future[Result]) -> Result:
    """Await a future that other requests share, so that cancelling this request does not cancel it."""
    return await asyncio.shield(asyncio.wrap_future(future))
