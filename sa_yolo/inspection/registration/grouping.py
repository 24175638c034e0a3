"""Merge observations into one group per object, by their tracks and box matches."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from sa_yolo.core.geodesy import compute_grid_cell
from sa_yolo.inspection.registration.box_matching import are_classes_compatible
from sa_yolo.inspection.registration.position_veto import may_be_one_object
from sa_yolo.inspection.survey import Observation, SurveyImage

_CAMERA_CELL_SIZE = 10.0  # in metres


@dataclass(eq=False, slots=True)
class _Group:
    observations: list[Observation] = field(default_factory=list)
    images: set[SurveyImage] = field(default_factory=set)
    by_camera_cell: dict[tuple[int, int], Observation] = field(default_factory=dict)  # a sample for the position veto


class Grouping:
    """A union-find over the observations of `images`. Initially, each video track is one group."""

    def __init__(self, images: Sequence[SurveyImage]) -> None:
        self._groups: dict[Observation, _Group] = {}
        tracks: dict[object, _Group] = {}
        for image in images:
            for observation in image.observations:
                track_key = (image.source, observation.track_id, observation.is_equipment)
                group = _Group() if observation.track_id is None else tracks.setdefault(track_key, _Group())
                group.observations.append(observation)
                group.images.add(image)
                if location := image.location:
                    group.by_camera_cell.setdefault(compute_grid_cell(location, _CAMERA_CELL_SIZE), observation)
                self._groups[observation] = group

    def merge_groups(self, first: Observation, second: Observation) -> bool:
        """Merge the groups of two observations unless they are distinct objects, and return whether they changed."""
        smaller, larger = sorted((self._groups[first], self._groups[second]), key=lambda group: len(group.observations))
        if not smaller.images.isdisjoint(larger.images):
            return False
        if not may_be_one_object(smaller.by_camera_cell.values(), larger.by_camera_cell.values()):
            return False
        larger.observations += smaller.observations
        larger.images |= smaller.images
        for cell, observation in smaller.by_camera_cell.items():
            larger.by_camera_cell.setdefault(cell, observation)
        self._groups.update(dict.fromkeys(smaller.observations, larger))
        return True

    def are_grouped(self, first: Observation, second: Observation) -> bool:
        return self._groups[first] is self._groups[second]

    def select_mergeable(self, candidates: Iterable[Observation], others: Sequence[Observation]) -> set[Observation]:
        """Return those of `candidates` that a match with one of `others` could add to another group."""
        other_groups = {self._groups[other]: other for other in others}
        return {
            candidate
            for candidate in candidates
            if (group := self._groups[candidate]) not in other_groups
            and any(
                are_classes_compatible(candidate, other) and group.images.isdisjoint(other_group.images)
                for other_group, other in other_groups.items()
            )
        }

    def list_groups(self) -> list[list[Observation]]:
        """Return the groups in order of first observation, each sorted best first."""
        groups: dict[_Group, list[Observation]] = {}
        for observation, group in self._groups.items():
            groups.setdefault(group, []).append(observation)
        return [sorted(group, key=get_rank_key, reverse=True) for group in groups.values()]


def get_rank_key(observation: Observation) -> tuple[bool, float]:
    """Rank observations with pixels first, and then by score."""
    return observation.image.has_pixels, observation.score or 0.0
