"""The stored state of a view's defects and candidates. Coordinates are the view's."""

import base64
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from sa_yolo.core.polygons import deserialize_polygons, project_polygons, serialize_polygons
from sa_yolo.inspection.area.region import Region
from sa_yolo.monitor.tracking.frames import Lighting, Patch, decode_jpeg, encode_jpeg, project_boxes

# What one image showed of a track. "changed" is a rejected spot with another appearance.
Outcome = Literal["missed", "detected", "larger", "smaller", "changed"]


class Detection(NamedTuple):
    """One box, with its mask as `serialize_polygons` returns it."""

    class_name: str
    score: float
    box: list[float]
    polygons: list[list[list[float]]] | None = None

    def project(self, homography: np.ndarray) -> "Detection":
        polygons = self.polygons and serialize_polygons(
            project_polygons(deserialize_polygons(self.polygons), homography)
        )
        return self._replace(box=project_boxes([self.box], homography)[0].round(2).tolist(), polygons=polygons)

    def to_region(self, image_size: list[int] | tuple[int, int]) -> Region:
        rings = deserialize_polygons(self.polygons) if self.polygons else None
        return Region(self.box, rings, (image_size[0], image_size[1]))


class StoredPatch(NamedTuple):
    """The patch of `box`, as a JPEG in Base64."""

    box: list[float]
    jpeg: str
    lighting: Lighting

    @classmethod
    def from_patch(cls, box: list[float], patch: Patch) -> "StoredPatch":
        return cls(box, base64.b64encode(encode_jpeg(patch.pixels)).decode(), patch.lighting)

    @classmethod
    def from_json(cls, box: list[float], jpeg: str, lighting: list[Any]) -> "StoredPatch":
        return cls(box, jpeg, Lighting(*lighting))

    def decode(self) -> Patch:
        return Patch(decode_jpeg(base64.b64decode(self.jpeg)), self.lighting)


@dataclass(eq=False)
class Track:
    """One spot.

    Args:
        detection: The detection that locates it: the latest one of its confirmed size.
        recent: Its detection or None in each of the last few images.
        outcomes: Those of the images since its last event, up to a limit.
        defect_id: None for a candidate.
        observation_id: Its latest observation in the register.
        is_present: Whether it is confirmed, and has been neither cleared nor repaired since.
        status: A person's decision that closed it.
        ignored_period: The start and end, as POSIX times, of the images that predate its repair.
        has_appeared: Whether a candidate's pixels changed when it was first detected.
        baseline: Its detection at its last event, which later areas are measured against.
        baseline_ratios: The first few such measurements. Their median corrects the error of `baseline`.
        min_level: The lowest ratio that counts as its size, so that one change cannot raise two events.
        baseline_patch: Its appearance at its last event.
        latest_patch: Its appearance at `detection`.
        background_patch: Its location before it appeared.
        absence_count: The number of images since its last detection that showed it to be gone.
        idle_count: The number of images since its last detection.
    """

    detection: Detection
    recent: list[Detection | None] = field(default_factory=list)
    outcomes: list[Outcome] = field(default_factory=list)
    defect_id: str | None = None
    observation_id: str | None = None
    is_present: bool = False
    status: Literal["rejected", "repaired"] | None = None
    ignored_period: list[float] | None = None
    has_appeared: bool = False
    baseline: Detection | None = None
    baseline_ratios: list[float] = field(default_factory=list)
    min_level: float = 0.0
    baseline_patch: StoredPatch | None = None
    latest_patch: StoredPatch | None = None
    background_patch: StoredPatch | None = None
    absence_count: int = 0
    idle_count: int = 0

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Track":
        values: dict[str, Any] = {name: data[name] and Detection(*data[name]) for name in ("detection", "baseline")}
        values["recent"] = [item and Detection(*item) for item in data["recent"]]
        for name in ("baseline_patch", "latest_patch", "background_patch"):
            values[name] = data[name] and StoredPatch.from_json(*data[name])
        return cls(**data | values)

    def reset_presence(self, is_present: bool) -> None:
        """Start again without evidence, because it was cleared or repaired, or was confirmed in another view."""
        self.is_present = is_present
        self.recent, self.outcomes, self.absence_count = [], [], 0
        if is_present:
            self.baseline = self.baseline_patch = self.latest_patch = None
