"""Decide whether one track is new, has grown or has cleared.

A detector misses objects and invents others, so no rule rests on detections alone. A change is confirmed quickly if the
pixels changed once and then stayed, and slowly if only the detections persist.
"""

import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from sa_yolo.inspection.area.growth import AreaRatio, combine_ratios, compare_regions
from sa_yolo.monitor.events import EventType
from sa_yolo.monitor.tracking.appearance import PatchDifference, compare_patches
from sa_yolo.monitor.tracking.frames import AlignedFrame
from sa_yolo.monitor.tracking.tracks import Detection, Outcome, StoredPatch, Track

CONFIRMATION_COUNT = 3  # the images that a change must span
OUTCOME_COUNT = 8
GROWTH_STEP = 1.5  # the nominal growth of one event
_MIN_GROWTH = 1.25  # the measured growth that indicates it
_MAX_SHRUNK_RATIO = 0.65
_MIN_PERSISTENT_COUNT = 5  # of `OUTCOME_COUNT` images, without a visible onset
_BASELINE_SAMPLE_COUNT = 7
_MIN_VISIBLE_FRACTION = 0.8


class TrackChange(NamedTuple):
    """A confirmed change. `area_ratio` is relative to the track's previous event."""

    type: EventType
    track: Track
    area_ratio: AreaRatio | None = None


class ImageContext(NamedTuple):
    """The image that is being processed.

    Args:
        frame: The image at full resolution.
        get_preview: Returns the preview from this many images ago, or None if the view has none.
        is_plain: Whether the view has no background, so that a blank occluder resembles a change of light.
        is_current: False for a repeated or a late image, which cannot show that a defect is gone.
        is_new_view: Whether the view is too new for any onset to be visible.
    """

    frame: AlignedFrame
    get_preview: Callable[[int], AlignedFrame | None]
    view_size: list[int]
    is_plain: bool
    is_current: bool
    is_new_view: bool


class TrackRules:
    """Applies one image to tracks."""

    def __init__(self, context: ImageContext) -> None:
        self._context = context

    def update_candidate(self, track: Track, detection: Detection | None, is_nested: bool) -> TrackChange | None:
        """Update a track that is not present. One that `is_nested` in a present defect must visibly appear."""
        if detection and not any(track.recent) and "detected" not in track.outcomes:
            track.has_appeared = self._has_onset(detection.box)
        _record_outcome(track, detection, "detected" if detection else "missed")
        if detection and not track.defect_id:
            track.detection = detection
        detections = list(filter(None, track.recent))
        if len(detections) < 2:
            return None
        box = detections[-1].box
        is_stable = self._is_stable(track, "detected", box)
        if is_stable and self._has_onset(box):
            preview = self._context.get_preview(CONFIRMATION_COUNT)
            track.background_patch = StoredPatch.from_patch(box, preview.sample_patch(box)) if preview else None
        elif not (is_stable and track.has_appeared):
            needs_no_onset = self._context.is_new_view or track.status == "repaired"
            is_expected = is_stable and needs_no_onset
            min_count = CONFIRMATION_COUNT if is_expected else _MIN_PERSISTENT_COUNT
            if not detection or track.outcomes.count("detected") < min_count or (is_nested and not track.has_appeared):
                return None
        track.is_present = True
        self._set_baseline(track, detections)
        return TrackChange("defect.new", track)

    def update_defect(
        self, track: Track, detection: Detection | None, area_fraction: float = 1.0
    ) -> TrackChange | None:
        """Update a present track. `area_fraction` is its fraction of a `detection` that covers other defects too."""
        if detection and track.baseline is None:
            self._set_baseline(track, [detection])
        _record_outcome(
            track, detection, self._classify_detection(track, detection, area_fraction) if detection else "missed"
        )
        if change := self._confirm_growth(track) or self._confirm_replacement(track):
            return change
        if self._context.is_current and track.status != "rejected":
            if detection:
                self._confirm_shrinkage(track)
            elif self._confirm_absence(track):
                track.reset_presence(False)
                return TrackChange("defect.cleared", track)
        return None

    def _classify_detection(self, track: Track, detection: Detection, area_fraction: float) -> Outcome:
        ratio = self._measure_ratio(track, detection) * area_fraction
        level = statistics.median(track.baseline_ratios)
        if ratio > _MIN_GROWTH * max(level, track.min_level):
            return "larger"
        if track.status == "rejected" and track.latest_patch:
            difference = self._compare_stored(track.latest_patch)
            if not difference.is_similar:
                return "changed" if self._is_unoccluded(track.latest_patch, difference) else "detected"
        if ratio < _MAX_SHRUNK_RATIO * level:
            return "smaller"
        if area_fraction == 1:
            track.detection, track.latest_patch = detection, self._store_patch(detection.box)
            if len(track.baseline_ratios) < _BASELINE_SAMPLE_COUNT:
                track.baseline_ratios.append(ratio)
        return "detected"

    def _confirm_growth(self, track: Track) -> TrackChange | None:
        detections = self._confirm_outcome(track, "larger")
        if not detections or (track.baseline_patch and self._has_same_outline(track.baseline_patch)):
            return None
        ratio = combine_ratios([self._compare_areas(track, detection) for detection in detections])
        level = statistics.median(track.baseline_ratios)
        next_level = GROWTH_STEP * max(level, track.min_level) / self._measure_ratio(track, detections[-1])
        self._set_baseline(track, detections)
        track.min_level = next_level
        return TrackChange("defect.grown", track, ratio._replace(value=ratio.value / level))

    def _confirm_replacement(self, track: Track) -> TrackChange | None:
        if detections := self._confirm_outcome(track, "changed"):
            self._set_baseline(track, detections)
            return TrackChange("defect.new", track)
        return None

    def _confirm_shrinkage(self, track: Track) -> None:
        """Lower the baseline of a defect that was partly removed, so that its regrowth is an event."""
        if track.latest_patch and track.outcomes[-_MIN_PERSISTENT_COUNT:].count("smaller") == _MIN_PERSISTENT_COUNT:
            difference = self._compare_stored(track.latest_patch)
            if not difference.is_identical and self._is_unoccluded(track.latest_patch, difference):
                self._set_baseline(track, list(filter(None, track.recent)))

    def _confirm_absence(self, track: Track) -> bool:
        """An image in which the spot is occluded neither adds to the count nor resets it."""
        patches = filter(None, (track.latest_patch, track.baseline_patch))
        pairs = [(patch, self._compare_stored(patch)) for patch in patches]
        if any(difference.is_identical for _, difference in pairs):
            track.absence_count = 0
        elif unoccluded := [difference for patch, difference in pairs if self._is_unoccluded(patch, difference)]:
            background = track.background_patch
            track.absence_count += unoccluded[0].resembles_surroundings or bool(
                background and self._compare_stored(background).is_identical
            )
        return track.absence_count >= CONFIRMATION_COUNT

    def _confirm_outcome(self, track: Track, outcome: Outcome) -> list[Detection]:
        """Return the recent detections with `outcome` if it is confirmed, and otherwise none."""
        pairs = zip(reversed(track.recent), reversed(track.outcomes), strict=False)
        detections = [detection for detection, other in pairs if detection and other == outcome][::-1]
        if len(detections) < 2:
            return []
        box = detections[-1].box
        is_persistent = track.outcomes[-1] == outcome and track.outcomes.count(outcome) >= _MIN_PERSISTENT_COUNT
        return detections if is_persistent or (self._is_stable(track, outcome, box) and self._has_onset(box)) else []

    def _is_stable(self, track: Track, outcome: Outcome, box: Sequence[float]) -> bool:
        """Return whether the first and the last of the recent images show the same thing in `box`."""
        difference = self._compare_previews(CONFIRMATION_COUNT - 1, box)
        has_both_outcomes = track.outcomes[-CONFIRMATION_COUNT :: CONFIRMATION_COUNT - 1] == [outcome, outcome]
        return difference is not None and (
            difference.has_similar_shape if has_both_outcomes else difference.is_identical
        )

    def _has_onset(self, box: Sequence[float]) -> bool:
        """Return whether `box` looked different just before the recent images."""
        difference = self._compare_previews(CONFIRMATION_COUNT, box)
        return difference is not None and not difference.is_identical

    def _compare_previews(self, age: int, box: Sequence[float]) -> PatchDifference | None:
        earlier, current = self._context.get_preview(age), self._context.get_preview(0)
        # The current patch is passed first, because its contrast sets the threshold.
        return compare_patches(current.sample_patch(box), earlier.sample_patch(box)) if earlier and current else None

    def _compare_stored(self, stored: StoredPatch) -> PatchDifference:
        return compare_patches(stored.decode(), self._context.frame.sample_patch(stored.box))

    def _has_same_outline(self, stored: StoredPatch) -> bool:
        """A stain that has grown over the whole patch differs only in its gain."""
        difference = self._compare_stored(stored)
        return difference.has_same_outline and difference.has_gain(self._compute_expected_gain(stored))

    def _compute_expected_gain(self, stored: StoredPatch) -> float:
        context = self._context
        return 1 if context.is_plain else (context.frame.lighting.brightness + 2) / (stored.lighting.brightness + 2)

    def _is_unoccluded(self, stored: StoredPatch, difference: PatchDifference) -> bool:
        frame = self._context.frame
        return (
            stored.lighting.is_monochrome == frame.lighting.is_monochrome
            and difference.has_same_surroundings(self._compute_expected_gain(stored))
            and frame.compute_visible_fraction(stored.box) >= _MIN_VISIBLE_FRACTION
        )

    def _measure_ratio(self, track: Track, detection: Detection) -> float:
        return self._compare_areas(track, detection).value

    def _compare_areas(self, track: Track, detection: Detection) -> AreaRatio:
        assert track.baseline is not None
        earlier, later = (item.to_region(self._context.view_size) for item in (track.baseline, detection))
        return compare_regions(earlier, later, np.eye(3)) or AreaRatio(1.0)

    def _set_baseline(self, track: Track, detections: list[Detection]) -> None:
        track.detection = track.baseline = detections[-1]
        track.baseline_ratios = [self._measure_ratio(track, detection) for detection in detections]
        track.baseline_patch = track.latest_patch = self._store_patch(track.detection.box)
        track.recent, track.outcomes, track.min_level, track.absence_count = [], [], 0.0, 0

    def _store_patch(self, box: list[float]) -> StoredPatch:
        return StoredPatch.from_patch(box, self._context.frame.sample_patch(box))


def _record_outcome(track: Track, detection: Detection | None, outcome: Outcome) -> None:
    track.recent = [*track.recent, detection][-CONFIRMATION_COUNT:]
    track.outcomes = [*track.outcomes, outcome][-OUTCOME_COUNT:]
    track.idle_count = 0 if detection else track.idle_count + 1
    if detection:
        track.absence_count = 0
