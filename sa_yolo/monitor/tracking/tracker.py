"""Assign one image's detections to the tracks of its view."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from sa_yolo.core.boxes import compute_areas, compute_pairwise_ioa
from sa_yolo.inspection.registration.alignment import IDENTITY
from sa_yolo.inspection.registration.box_matching import ViewBox, match_boxes
from sa_yolo.inspection.survey import Observation, SurveyImage
from sa_yolo.monitor.tracking.frames import Lighting
from sa_yolo.monitor.tracking.rules import CONFIRMATION_COUNT, OUTCOME_COUNT, ImageContext, TrackChange, TrackRules
from sa_yolo.monitor.tracking.tracks import Detection, Track

_MIN_IOU = 0.25  # except for a detection that contains a present defect, or lies inside an absent one
_MIN_NESTED_IOA = 0.6
_MAX_ABSENT_COUNT = 50  # per view: the cleared and repaired defects that keep their id if they return


class PreviewRecord(NamedTuple):
    """The arguments of `AlignedFrame` for a stored preview."""

    to_view: list[list[float]]
    lighting: Lighting


@dataclass
class ViewTracks:
    """A view's tracks, and its last few previews, oldest first. `preview_count` counts all that it has had."""

    tracks: list[Track] = field(default_factory=list)
    previews: list[PreviewRecord] = field(default_factory=list)
    preview_count: int = 0

    @classmethod
    def from_json(cls, data: dict[str, Any] | None) -> "ViewTracks":
        if data is None:
            return cls()
        previews = [PreviewRecord(to_view, Lighting(*lighting)) for to_view, lighting in data["previews"]]
        return cls(list(map(Track.from_json, data["tracks"])), previews, data["preview_count"])


class TrackingResult(NamedTuple):
    changes: list[TrackChange]
    detection_indices: dict[Track, int]  # for each track that the image detected


def update_tracks(
    state: ViewTracks, detections: Sequence[Detection], context: ImageContext, paused_tracks: Sequence[Track] = ()
) -> TrackingResult:
    """Update `state` with one image. `paused_tracks` absorb their detections, and do not change."""
    present = [track for track in state.tracks if track.is_present]
    indices: dict[Track, int] = {}
    for tracks in (present, [track for track in state.tracks if not track.is_present]):
        indices |= _match_detections(tracks, detections, set(indices.values()), context.view_size)
    for index in sorted(set(range(len(detections))) - set(indices.values())):
        state.tracks.append(Track(detections[index]))
        indices[state.tracks[-1]] = index
    assigned = {track: detections[index] for track, index in indices.items()}

    rules = TrackRules(context)
    changes = []
    undetected = [track for track in present if track not in assigned]
    enclosed = {track: _select_inside(undetected, assigned[track]) for track in present if track in assigned}
    for track in present:
        if not any(track in group for group in enclosed.values()):  # otherwise it has joined another defect
            areas = compute_areas(np.array([item.detection.box for item in (track, *enclosed.get(track, ()))]))
            area_fraction = float(areas[0] / areas.sum()) if len(areas) > 1 else 1.0
            changes.append(rules.update_defect(track, assigned.get(track), area_fraction))
    candidates = [track for track in state.tracks if track not in present and track not in paused_tracks]
    for track in sorted(candidates, key=lambda track: -compute_areas(np.array(track.detection.box))):
        parents = (
            _select_overlapping(state.tracks, assigned.get(track, track.detection))
            if track in assigned or any(track.recent)
            else []
        )
        if any(map(_is_changing, parents)):  # it is a part of that change
            track.reset_presence(False)
            track.idle_count += 1
        else:
            changes.append(rules.update_candidate(track, assigned.get(track), is_nested=bool(parents)))
    return TrackingResult(list(filter(None, changes)), indices)


def prune_tracks(state: ViewTracks) -> None:
    """Drop the candidates that are no longer detected, and the longest-absent defects above the limit."""
    absent = sorted(
        (track for track in state.tracks if track.defect_id and not track.is_present),
        key=lambda track: track.idle_count,
    )
    dropped = set(absent[_MAX_ABSENT_COUNT:])
    state.tracks = [
        track
        for track in state.tracks
        if track not in dropped and (track.defect_id or track.idle_count < OUTCOME_COUNT // 2)
    ]


def _match_detections(
    tracks: Sequence[Track], detections: Sequence[Detection], used_indices: set[int], view_size: list[int]
) -> dict[Track, int]:
    image = SurveyImage("", view_size[0], view_size[1])

    def create_observation(detection: Detection) -> Observation:
        x1, y1, x2, y2 = detection.box
        return Observation(image, detection.class_name, (x1, y1, x2, y2), detection.score)

    by_track = {create_observation(track.detection): track for track in tracks}
    by_index = {create_observation(item): index for index, item in enumerate(detections) if index not in used_indices}
    track_boxes, boxes = (list(map(ViewBox.from_observation, group)) for group in (by_track, by_index))
    return {
        by_track[match.first]: by_index[match.second]
        for match in match_boxes(track_boxes, boxes, IDENTITY, lambda _: None, allows_change=True)
        if match.score + 1 >= _MIN_IOU
        or (by_track[match.first].is_present and match.second.size.prod() > match.first.size.prod())
        or _is_inside_absent_defect(detections[by_index[match.second]], by_track[match.first])
    }


def _is_inside_absent_defect(detection: Detection, track: Track) -> bool:
    """Return whether `detection` may be the return of a cleared or repaired leak, which starts small again."""
    ioa = compute_pairwise_ioa(np.array([detection.box]), np.array([track.detection.box]))[0, 0]
    return track.defect_id is not None and not track.is_present and bool(ioa >= _MIN_NESTED_IOA)


def _is_changing(track: Track) -> bool:
    """Return whether `track` has just had an event, or is about to."""
    return len(track.outcomes) < CONFIRMATION_COUNT or "larger" in track.outcomes[-CONFIRMATION_COUNT:]


def _select_inside(tracks: Sequence[Track], detection: Detection) -> list[Track]:
    """Return those of `tracks` that have the class of `detection`, and lie mostly inside it."""
    boxes = np.reshape([track.detection.box for track in tracks], (-1, 4))
    fractions = compute_pairwise_ioa(boxes, np.array([detection.box]))[:, 0]
    return _select_by_fraction(tracks, fractions, detection.class_name)


def _select_overlapping(tracks: Sequence[Track], detection: Detection) -> list[Track]:
    """Return the present tracks that have the class of `detection`, and lie mostly inside or around it."""
    present = [track for track in tracks if track.is_present]
    boxes = np.reshape([track.detection.box for track in present], (-1, 4))
    fractions = compute_pairwise_ioa(np.array([detection.box]), boxes)[0]
    return [*_select_inside(present, detection), *_select_by_fraction(present, fractions, detection.class_name)]


def _select_by_fraction(tracks: Sequence[Track], fractions: np.ndarray, class_name: str) -> list[Track]:
    candidates = (tracks[index] for index in np.flatnonzero(fractions >= _MIN_NESTED_IOA).tolist())
    return [track for track in candidates if track.detection.class_name == class_name]
