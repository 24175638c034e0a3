"""The inference loop: batching, tiling, test-time augmentation (TTA), NMS and mask decoding.

Validation, testing, export verification and prediction all use it, so their results agree.
"""

import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from sa_yolo.core.boxes import MAX_DETECTIONS, clip_boxes
from sa_yolo.core.instances import Instances
from sa_yolo.core.lazy_masks import trace_masks
from sa_yolo.core.letterbox import Letterbox, batch_by_input_size
from sa_yolo.core.metadata import ModelMetadata, to_threshold_array
from sa_yolo.core.postprocessing import select_detections
from sa_yolo.core.progress import Progress
from sa_yolo.inference import tta
from sa_yolo.inference.engine import Candidates, Engine, HostEngine, PendingCandidates, RunNetwork
from sa_yolo.inference.jpeg import decode_without_gil
from sa_yolo.inference.tile_masks import map_tile_detections, release_prototypes
from sa_yolo.inference.tile_merging import MIN_SCORE_FRACTION, merge_tile_detections
from sa_yolo.inference.tiling import compute_decode_size, compute_tile_windows, select_tiles_near
from sa_yolo.io.images import decode_image

PendingDetections = Callable[[], list[Instances]]  # blocks, then returns the detections of each input
_MAX_PENDING_BATCHES = 4  # of one image's tiles
MIN_FUSION_SCORE = 0.001
_MIN_HINT_SCORE = 0.02  # for a detection in the whole image to select the tiles around it


class PreparedImage(NamedTuple):
    """An image that is preprocessed for a `Predictor`."""

    letterbox: Letterbox
    pixels: np.ndarray  # the letterboxed input or, with tiling, the image itself, possibly downscaled


@dataclass(frozen=True)
class Predictor:
    """Detects objects in images, in each original image's pixels. Build one for a model with `from_metadata`.

    Args:
        network: A runtime's engine, or any function from a NumPy batch to its candidates.
        batch_size: The maximum number of images or tiles in one forward pass.
        thresholds: The confidence threshold, as a scalar or with shape (classes,).
        tile_size: A tile's side in the original image's pixels, or None for no tiling.
        max_detections: The maximum number of detections for one image or tile.
        threshold_scale: If below 1, boxes down to this fraction of `thresholds` are kept too. Others are unaffected.
        uses_tta: Whether to apply TTA to each image or tile.
        near_labels: If the whole image has a detection of one of these classes, only tiles with detections are run.
        decodes_masks: Whether the detections of a network with masks have polygons.
        box_only_labels: The classes that never have polygons, because they were trained without any.
        traces_masks: If False, `polygons` holds lazy masks, and the caller applies `trace_masks` to those it keeps.
    """

    network: Engine[Any] | RunNetwork
    batch_size: int
    thresholds: float | np.ndarray
    tile_size: int | None = None
    max_detections: int = MAX_DETECTIONS
    threshold_scale: float = 1.0
    uses_tta: bool = False
    near_labels: tuple[int, ...] = ()
    decodes_masks: bool = True
    box_only_labels: tuple[int, ...] = ()
    traces_masks: bool = True

    @classmethod
    def from_metadata(
        cls,
        network: Engine[Any] | RunNetwork,
        metadata: ModelMetadata,
        batch_size: int,
        thresholds: float | np.ndarray | None = None,
        *,
        max_detections: int = MAX_DETECTIONS,
        tile: bool | None = None,
        tile_size: int | None = None,
        uses_tta: bool | None = None,
        near_labels: tuple[int, ...] = (),
        decodes_masks: bool = True,
    ) -> Self:
        """Build a predictor with the thresholds, tiling and TTA of `metadata`, except where an argument overrides them.

        Args:
            network: A runtime's engine, or any function from a NumPy batch to its candidates.
            metadata: The model's metadata.
            batch_size: The maximum number of images or tiles in one forward pass.
            thresholds: The confidence threshold, as a scalar or with shape (classes,).
            max_detections: The maximum number of detections for one image or tile.
            tile: Whether to use tiled inference.
            tile_size: A tile's side in the original image's pixels. It implies `tile`.
            uses_tta: Whether to use test-time augmentation.
            near_labels: The classes whose detections in the whole image select the tiles to run.
            decodes_masks: Whether the detections of a model with masks have polygons.
        """
        uses_tta = metadata.second_look if uses_tta is None else uses_tta
        return cls(
            network,
            batch_size,
            to_threshold_array(metadata.get_class_thresholds(uses_tta)) if thresholds is None else thresholds,
            metadata.resolve_tile_size(tile, tile_size),
            max_detections,
            uses_tta=uses_tta,
            near_labels=near_labels,
            decodes_masks=decodes_masks,
            box_only_labels=tuple(
                label for label, name in enumerate(metadata.class_names) if name in metadata.box_only_classes
            ),
        )

    @property
    def engine(self) -> Engine[Any]:
        return self.network if isinstance(self.network, Engine) else HostEngine(self.network)

    @property
    def min_score(self) -> float:
        """The lowest candidate score that a whole image's detections depend on."""
        min_threshold = float(np.asarray(self.thresholds).min())
        return min(min_threshold, MIN_FUSION_SCORE) if self.uses_tta else min_threshold

    def prepare_array(self, letterbox: Letterbox, pixels: np.ndarray) -> PreparedImage:
        """Preprocess a uint8 (height, width, 3) RGB image at any scale."""
        return PreparedImage(letterbox, pixels if self.tile_size else letterbox.create_input(pixels))

    def prepare_file(self, letterbox: Letterbox, path: str | Path) -> PreparedImage:
        """Decode an image file at the lowest sufficient resolution, and preprocess it."""
        side = compute_decode_size(letterbox, self.tile_size) if self.tile_size else letterbox.size
        decode_file = decode_without_gil if self.tile_size and self.engine.is_asynchronous else decode_image
        return self.prepare_array(letterbox, decode_file(path, side))

    def __call__(self, prepared_images: Sequence[PreparedImage]) -> list[Instances]:
        """Return each image's detections, by descending score."""
        if self.tile_size:
            return self._finish_masks([self._detect_tiled(image, self.tile_size) for image in prepared_images])
        return replace(self, thresholds=self.thresholds * self.threshold_scale)._detect_untiled(prepared_images)

    def detect_with_timing(
        self, letterboxes: Sequence[Letterbox], load_input: Callable[[int], PreparedImage], description: str
    ) -> tuple[list[Instances], float]:
        """Detect objects in every image, and measure the throughput.

        Args:
            letterboxes: One for each image.
            load_input: Loads the image at an index. It is called just before that image's batch runs.
            description: The label of the progress report.

        Returns:
            Each image's detections, and the images per second.
        """
        detections: dict[int, Instances] = {}
        timings = []
        with Progress(description, len(letterboxes)) as progress:
            for batch in batch_by_input_size(letterboxes, 1 if self.tile_size else self.batch_size):
                load_start_time = time.perf_counter()
                inputs = [load_input(index) for index in batch]
                # Decoding at full resolution is part of the cost of tiled inference.
                start_time = load_start_time if self.tile_size else time.perf_counter()
                detections.update(zip(batch, self(inputs), strict=True))
                timings.append((len(batch), time.perf_counter() - start_time))
                progress.advance(len(batch))
        return [detections[index] for index in range(len(letterboxes))], compute_throughput(timings)

    def submit_batch(
        self, letterboxes: Sequence[Letterbox], inputs: Any, candidates: PendingCandidates | None = None
    ) -> PendingDetections:
        """Start detection on a batch of letterboxed inputs in the engine's memory, without tiling them.

        `candidates` is the network's output down to `min_score`, if the caller has requested it already.
        """
        pending = self._submit_untraced(letterboxes, inputs, candidates)
        return lambda: self._finish_masks(pending())

    def _finish_masks(self, detections: list[Instances]) -> list[Instances]:
        return list(map(trace_masks, detections)) if self.traces_masks else detections

    def _submit_untraced(
        self, letterboxes: Sequence[Letterbox], inputs: Any, candidates: PendingCandidates | None = None
    ) -> PendingDetections:
        """As `submit_batch`, but the detections have lazy masks."""
        candidates = candidates or self.engine.submit(inputs, self.min_score, self.batch_size)
        if not self.uses_tta:
            return lambda: self._record_detections(self._postprocess_candidates(letterboxes, candidates()))

        # A low-confidence box adds to its match's score, so each pass keeps boxes far below the thresholds.
        low_threshold_predictor = replace(
            self, thresholds=np.minimum(self.thresholds, MIN_FUSION_SCORE), max_detections=2 * self.max_detections
        )
        upscaled = list(map(tta.upscale_letterbox, letterboxes))
        tta_candidates = self._submit_tta(letterboxes, inputs)

        def fuse_passes() -> list[Instances]:
            first = low_threshold_predictor._postprocess_candidates(letterboxes, candidates())
            passes = zip(
                first, low_threshold_predictor._postprocess_candidates(upscaled, tta_candidates()), strict=True
            )
            return self._record_detections(
                [self._filter_by_confidence(tta.fuse_detections(*pair, self.max_detections)) for pair in passes]
            )

        return fuse_passes

    def _submit_tta(self, letterboxes: Sequence[Letterbox], inputs: Any) -> PendingCandidates:
        """Images that share an input size can differ in their upscaled input size, so they are batched again."""
        upscaled = list(map(tta.upscale_letterbox, letterboxes))
        groups = batch_by_input_size(upscaled, self.batch_size)
        pending = []
        for group in groups:
            group_inputs = inputs if len(groups) == 1 else inputs[group]
            group_letterboxes = [letterboxes[index] for index in group]
            pending.append(self.engine.submit(group_inputs, self.min_score, self.batch_size, group_letterboxes))

        def unmirror_candidates() -> list[Candidates]:
            results: dict[int, Candidates] = {}
            for group, wait in zip(groups, pending, strict=True):
                for index, candidates in zip(group, wait(), strict=True):
                    results[index] = tta.mirror_candidates(candidates, upscaled[index].input_size[0])
            return [results[index] for index in range(len(upscaled))]

        return unmirror_candidates

    def _postprocess_candidates(
        self, letterboxes: Sequence[Letterbox], candidates: Sequence[Candidates]
    ) -> list[Instances]:
        results = []
        for letterbox, (boxes, scores, *mask_outputs) in zip(letterboxes, candidates, strict=True):
            detections = select_detections(
                letterbox,
                boxes,
                scores,
                self.thresholds,
                self.max_detections,
                mask_outputs if self.decodes_masks else (),
            )
            if self.box_only_labels:
                detections.polygons[np.isin(detections.labels, self.box_only_labels)] = None
            results.append(detections)
        return results

    def _record_detections(self, detections: list[Instances]) -> list[Instances]:
        """A hook for subclasses, which sees the detections of every whole image and tile."""
        return detections

    def _detect_untiled(self, prepared_images: Sequence[PreparedImage]) -> list[Instances]:
        """Detect without tiling. Images that share an input size are batched together."""
        detections: dict[int, Instances] = {}
        for indices in batch_by_input_size(
            [prepared_image.letterbox for prepared_image in prepared_images], self.batch_size
        ):
            batch = [prepared_images[index] for index in indices]
            inputs = self.engine.upload_batch([prepared_image.pixels for prepared_image in batch])
            pending = self.submit_batch([prepared_image.letterbox for prepared_image in batch], inputs)
            detections.update(zip(indices, pending(), strict=True))
        return [detections[index] for index in range(len(prepared_images))]

    def _filter_by_confidence(self, detections: Instances, scale: float = 1.0) -> Instances:
        """Return the detections whose score is at least `scale` times their class's threshold."""
        thresholds = self.thresholds[detections.labels] if isinstance(self.thresholds, np.ndarray) else self.thresholds
        return detections.select(detections.scores >= thresholds * scale)

    def _detect_tiled(self, prepared_image: PreparedImage, tile_size: int) -> Instances:
        letterbox = prepared_image.letterbox
        height, width = prepared_image.pixels.shape[:2]
        windows = compute_tile_windows(
            width, height, round(tile_size * max(width, height) / max(letterbox.width, letterbox.height))
        )
        image = self.engine.upload_image(prepared_image.pixels)
        low_threshold_predictor = (
            replace(self, thresholds=np.minimum(self.thresholds, _MIN_HINT_SCORE)) if self.near_labels else self
        )
        overview = self.engine.extract_tiles(image, np.array([[0, 0, width, height]]), letterbox)
        wait_for_overview = cache(low_threshold_predictor._submit_untraced([letterbox], overview))
        if len(windows) == 1:
            return self._filter_by_confidence(wait_for_overview()[0])

        scale_to_original = np.array([letterbox.width / width, letterbox.height / height] * 2, np.float32)
        if self.near_labels:
            (hints,) = wait_for_overview()
            hints = hints.select(hints.scores >= _MIN_HINT_SCORE)
            if np.isin(hints.labels, self.near_labels).any():  # otherwise the equipment may be too small to detect
                windows = windows[select_tiles_near(windows * scale_to_original, hints.boxes)]
        offsets = np.tile(windows[:, :2], 2).astype(np.float32)
        tile_detections = [
            map_tile_detections(detections, offset, scale_to_original)
            for detections, offset in zip(self._detect_in_windows(image, letterbox, windows), offsets, strict=True)
        ]
        merged = merge_tile_detections(
            tile_detections, windows * scale_to_original, self._filter_by_confidence(wait_for_overview()[0])
        )
        merged = replace(merged, boxes=clip_boxes(merged.boxes, letterbox.width, letterbox.height))
        return self._filter_by_confidence(merged, self.threshold_scale)

    def _detect_in_windows(self, image: Any, letterbox: Letterbox, windows: np.ndarray) -> list[Instances]:
        """Return each tile's detections, in tile pixels. NMS on one batch overlaps inference on the next few."""
        # A low-confidence tile detection can complete a high-confidence one, so the thresholds are lowered.
        tile_thresholds = np.maximum(
            self.thresholds * MIN_SCORE_FRACTION, np.minimum(self.thresholds, MIN_FUSION_SCORE)
        )
        tile_predictor = replace(self, thresholds=tile_thresholds)
        width, height = (windows[0, 2:] - windows[0, :2]).tolist()
        tile_letterbox = letterbox._replace(width=width, height=height)
        detections = []
        pending: deque[PendingDetections] = deque()
        for start in range(0, len(windows), self.batch_size):
            batch = windows[start : start + self.batch_size]
            pending.append(
                tile_predictor._submit_untraced(
                    [tile_letterbox] * len(batch), self.engine.extract_tiles(image, batch, tile_letterbox)
                )
            )
            if len(pending) == _MAX_PENDING_BATCHES or not self.engine.is_asynchronous:
                detections += [release_prototypes(tile, width * height) for tile in pending.popleft()()]
        return detections + [detections for wait in pending for detections in wait()]


def compute_throughput(timings: Sequence[tuple[int, float]]) -> float:
    """Return images per second from each batch's (image count, seconds), excluding the first batch as warm-up."""
    image_count, seconds = np.sum(timings[1:] or timings, 0)
    return float(image_count / seconds)
