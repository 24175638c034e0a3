"""The data model of a report: a survey's images, their observations, and the findings that group observations."""

import hashlib
import io
import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from PIL import Image

from sa_yolo.core.polygons import Rings, deserialize_polygons
from sa_yolo.inspection.area.growth import BOX_MARGIN
from sa_yolo.inspection.area.region import Area, Region
from sa_yolo.inspection.area.scale import ScaleKind
from sa_yolo.io.camera import CameraPose, CaptureMetadata
from sa_yolo.io.images import decode_image
from sa_yolo.storage.review_records import Box, BoxDecision, ImageKey, format_box_key

ChangeStatus = Literal["new", "still there", "reopened", "joined another", "not seen again", "not photographed"]
ReviewStatus = Literal["unchecked", "accepted", "rejected", "repaired"]
PositionKind = Literal["georeferenced", "rangefinder", "triangulated", "on the ground", "camera", "none"]
_DIGEST_LENGTH = 24  # hexadecimal digits


def compute_digest(*values: object) -> str:
    """Return a stable digest of JSON-serializable `values`. The register stores it, so it must not change."""
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:_DIGEST_LENGTH]


class FileStamp(NamedTuple):
    """Where an input's content was last verified. While the size and time are unchanged, it is not hashed again."""

    path: Path
    byte_count: int
    modified_ns: int

    @classmethod
    def from_path(cls, path: Path) -> "FileStamp":
        status = path.stat()
        return cls(path, status.st_size, status.st_mtime_ns)


class RunFile(NamedTuple):
    """A detections.json file, and the digest of its bytes, which identifies it after it is moved."""

    path: Path
    digest: str


class MarkedView(NamedTuple):
    """An image's registration with one in which a scale is marked."""

    marks_id: str  # a key of `Register.scale_marks`
    registration_error: float  # relative, of an area
    homography: Sequence[float]  # 9 values, from the image to the marked one

    def prepend_homography(self, homography: np.ndarray, registration_error: float = 0.0) -> "MarkedView":
        """Return the link of another image, from which `homography` maps to this link's."""
        values = (np.reshape(self.homography, (3, 3)) @ homography).ravel().tolist()
        return MarkedView(self.marks_id, math.hypot(self.registration_error, registration_error), values)


@dataclass(eq=False, slots=True)
class SurveyImage:
    """One inspected image, TIFF page or video frame.

    Args:
        source: The name of its file or stream in the report.
        file: The file with its pixels. None for a missing image, and for a frame that was not saved.
        is_heading_checked: Whether an overlapping image has verified or corrected `pose.yaw`.
        heading_error: The error of the recorded yaw, in degrees.
        ground_distance: The camera's height above the ground in metres, estimated from overlapping images.
        content_id: The `compute_content_id` of its image or video file, if it is known.
        stored_view: Reads the register's downscaled JPEG copy, which stands in for a missing `file`.
        stored_scene: Reads the register's result of `Associator.serialize_scene`.
        fixed_view: If other images show the same view, its index, the scale from this image's areas to its own, and
            the 9 values of `view_homography`, which a register of format 1 lacks.
        id: Its permanent id in the register.
        recorded_path: Its path as detections.json stores it.
        run_digest: The `RunFile.digest` of that detections.json.
        model: The hash of the model that processed it.
        stamp: None if its file has never been found.
    """

    source: str
    width: int
    height: int
    file: Path | None = None
    page: int | None = None
    frame: int | None = None
    seconds: float | None = None
    capture: CaptureMetadata = field(default_factory=CaptureMetadata)
    pose: CameraPose | None = None
    is_heading_checked: bool = False
    heading_error: float = 0.0
    ground_distance: float | None = None
    observations: list["Observation"] = field(default_factory=list, repr=False)
    content_id: str | None = None
    stored_view: Callable[[], bytes] | None = None
    stored_scene: Callable[[], bytes] | None = None
    fixed_view: Sequence[float] | None = None
    id: str = ""
    recorded_path: str = ""
    run_digest: str | None = None
    model: str | None = None
    stamp: FileStamp | None = None
    marked_view: MarkedView | None = None

    @property
    def key(self) -> ImageKey:
        """Its key in detections.json and in the review store."""
        return ImageKey(self.recorded_path, self.frame, self.page)

    @property
    def has_pixels(self) -> bool:
        return self.file is not None or self.stored_view is not None

    @property
    def location(self) -> tuple[float, float] | None:
        """The camera's latitude and longitude."""
        if self.capture.latitude is None or self.capture.longitude is None:
            return None
        return self.capture.latitude, self.capture.longitude

    @property
    def is_nadir(self) -> bool:
        return self.pose is not None and abs(self.pose.pitch + 90) < 10

    @property
    def view_homography(self) -> np.ndarray:
        """The (3, 3) map from its pixels to those of its fixed view."""
        _, area_scale, *values = self.fixed_view or (0, 1)
        return np.reshape(values, (3, 3)) if values else np.diag([area_scale**0.5, area_scale**0.5, 1])

    def load_pixels(self, long_side: int | None = None) -> np.ndarray:
        """Decode `file`, or else the stored view, to an RGB array. It may be smaller than `width` and `height`."""
        if self.file is not None:
            return decode_image(self.file, long_side, self.page)
        assert self.stored_view is not None
        return np.asarray(Image.open(io.BytesIO(self.stored_view())))


@dataclass(eq=False, slots=True)
class Observation:
    """One box in one image, detected by the model or added by a reviewer."""

    image: SurveyImage
    class_name: str
    box: Box
    score: float | None  # None for a box that a reviewer added
    is_equipment: bool = False
    track_id: int | None = None  # unique within its video
    decision: BoxDecision | None = None
    id: str = ""  # permanent, and derived from the image's id and `key`
    defect_id: str | None = None  # as first assigned; `Register.resolve_defect_id` applies merges
    equipment_index: int | None = None  # of its equipment instance in the survey
    last_seen: str | None = None  # the capture time at which `watch` last detected the defect in this state
    polygons: Rings | None = field(default=None, repr=False)  # as detected; `region` has a reviewer's corrections
    _cached_region: tuple[BoxDecision | None, Region] | None = field(default=None, init=False, repr=False)

    @property
    def region(self) -> Region:
        """The corrected box and polygons."""
        if self._cached_region is None or self._cached_region[0] is not self.decision:
            polygons = self.decision.resolve_polygons(self.polygons) if self.decision else self.polygons
            rings = self.polygons if polygons is self.polygons else deserialize_polygons(polygons or ())
            self._cached_region = (
                self.decision,
                Region(self.corrected_box, rings, (self.image.width, self.image.height)),
            )
        return self._cached_region[1]

    @property
    def has_reviewed_polygons(self) -> bool:
        return bool(self.decision and self.decision.polygons)

    @property
    def is_rejected(self) -> bool:
        return self.decision is not None and self.decision.status == "rejected"

    @property
    def is_withdrawn(self) -> bool:
        """Whether a reviewer added the box and then deleted it."""
        return self.score is None and not (self.decision and self.decision.status == "accepted")

    @property
    def key(self) -> str:
        """The observation's identifier within its image."""
        return self.decision.key if self.decision else format_box_key(self.class_name, self.box)

    @property
    def corrected_class(self) -> str:
        return self.decision.class_name if self.decision else self.class_name

    @property
    def corrected_box(self) -> Box:
        return self.decision.xyxy if self.decision else self.box

    @property
    def is_corrected(self) -> bool:
        """Whether a reviewer added the box, or changed its class or corners."""
        return self.score is None or (self.corrected_class, self.corrected_box) != (self.class_name, self.box)

    @property
    def centre(self) -> np.ndarray:
        return np.add(self.corrected_box[:2], self.corrected_box[2:]) / 2

    @property
    def size(self) -> np.ndarray:
        """The corrected box's width and height, each at least 1 pixel."""
        return np.maximum(np.subtract(self.corrected_box[2:], self.corrected_box[:2]), 1.0)


class Position(NamedTuple):
    """A finding's location and physical size. Lengths are in metres."""

    kind: PositionKind = "none"
    latitude: float | None = None
    longitude: float | None = None
    uncertainty: float | None = None
    width: float | None = None
    height: float | None = None
    size_uncertainty: float | None = None  # of the longer side

    @property
    def location(self) -> tuple[float, float] | None:
        return None if self.latitude is None or self.longitude is None else (self.latitude, self.longitude)


class FindingReview(NamedTuple):
    """A finding's effective review state."""

    status: ReviewStatus = "unchecked"
    class_name: str | None = None
    severity: str | None = None
    note: str = ""
    who: str = ""
    time: str = ""
    conflict: str = ""  # describes the decisions that disagree

    @property
    def is_closed(self) -> bool:
        return self.status in ("rejected", "repaired")


class ImageRegion(NamedTuple):
    """A box in an image."""

    image: SurveyImage
    box: Box


class HistoryEntry(NamedTuple):
    """One survey's result for a defect, or one decision on it."""

    time: str
    text: str
    region: ImageRegion | None = None


class AreaSample(NamedTuple):
    """A defect's area at one time. Its interval omits the errors that all samples share, such as the scale's."""

    time: str
    observation: Observation
    area: Area


class EarlierRegion(NamedTuple):
    """A defect's mask at an earlier `time`, in the pixels of the image of a later `observation`."""

    observation: Observation
    polygons: Rings
    time: str | None


@dataclass(eq=False)
class Finding:
    """One defect or one equipment instance, with its observations in the last survey that detected it, best first.

    Args:
        id: Its number, which is constant within one report directory.
        equipment: The equipment instance that contains this defect.
        earlier_id: Its number in the earlier report.
        defect_id: A defect's permanent id.
        merged_ids: Its former ids.
        area_ratio: Its area over that in the previous survey that detected it.
        area_ratio_interval: The 95% interval of `area_ratio`. It has no upper bound for a mask that is cut.
        growth: Its area over that in the first survey that detected it.
        growth_margin: The `growth` above which it has clearly grown.
        metric_area: Its area in square metres, if `scale_kind` is not None.
        area_series: Oldest first, in square metres if it has a `metric_area`, and else in pixels of its best view.
        age: The number of surveys since that one.
        covering_region: For a defect that was not seen again, its location in a current image.
        priority: An open defect's rank, from 1.
    """

    id: int
    observations: list[Observation]
    review: FindingReview = field(default_factory=FindingReview)
    position: Position = field(default_factory=Position)
    asset: str = ""
    equipment: "Finding | None" = None
    change: ChangeStatus | None = None
    size_change: str | None = None
    earlier_id: int | None = None
    defect_id: str | None = None
    merged_ids: list[str] = field(default_factory=list)
    first_seen: str | None = None
    last_seen: str | None = None
    area_ratio: float | None = None
    area_ratio_interval: tuple[float, float | None] | None = None
    growth: float = 1.0
    growth_margin: float = BOX_MARGIN
    metric_area: Area | None = None
    scale_kind: ScaleKind | None = None
    area_series: list[AreaSample] = field(default_factory=list, repr=False)
    earlier_region: EarlierRegion | None = field(default=None, repr=False)
    age: int = 0
    covering_region: ImageRegion | None = None
    history: list[HistoryEntry] = field(default_factory=list)
    priority: int | None = None
    priority_reason: str | None = None

    @property
    def best(self) -> Observation:
        return self.observations[0]

    @property
    def area(self) -> Area:
        """Its area in the pixels of its best view."""
        return self.best.region.area

    @property
    def area_px(self) -> float:
        return self.area.value

    @property
    def area_m2(self) -> float | None:
        return self.metric_area.value if self.metric_area else None

    @property
    def area_kind(self) -> str:
        return self.best.region.kind

    @property
    def class_name(self) -> str:
        return self.review.class_name or self.best.class_name

    @property
    def is_rejected(self) -> bool:
        return self.review.status == "rejected"


@dataclass(eq=False)
class Survey:
    """The merged results of one or more `predict` runs.

    Args:
        runs: The runs' detections.json files.
        images: Every image, page and frame, without duplicates.
        class_names: Every class, in the models' order.
        equipment: The classes that are not defects, in this survey and in earlier ones.
        ignored_classes: The classes that are not defects in this survey alone.
        warnings: Limitations of the results, most important first.
        facts: The provenance of the results, as names and values.
        problems: The `path` and `message` of each input that was not processed completely.
        id: Its id in the register.
        name: The name of its results directory.
        time: Its latest capture time, or else the time of its files, as ISO 8601.
        report_directory: Where its report was last written.
        association_digest: The digest of the input from which its observations were last grouped.
        is_watch: Whether it is the evidence of `watch`, whose output directory is `report_directory`. It has no runs.
    """

    runs: list[RunFile] = field(default_factory=list)
    images: list[SurveyImage] = field(default_factory=list)
    class_names: list[str] = field(default_factory=list)
    equipment: list[str] = field(default_factory=list)
    ignored_classes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    facts: dict[str, str] = field(default_factory=dict)
    problems: list[dict[str, str]] = field(default_factory=list)
    id: str = ""
    name: str = ""
    time: str = ""
    report_directory: Path | None = None
    association_digest: str = ""
    is_watch: bool = False

    @property
    def files(self) -> list[Path]:
        return [run.path for run in self.runs]

    @property
    def has_capture_times(self) -> bool:
        return any(image.capture.time for image in self.images)

    @property
    def observations(self) -> list[Observation]:
        return [observation for image in self.images for observation in image.observations]
