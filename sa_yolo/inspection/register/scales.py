"""Keep a user's scale marks in the register, and link each defect's image to the marked image of its view."""

import base64
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from sa_yolo.core.errors import UserError
from sa_yolo.inspection.area import marks
from sa_yolo.inspection.area.marks import ScaleMarks
from sa_yolo.inspection.notes import format_examples
from sa_yolo.inspection.register.model import Register, create_timestamp
from sa_yolo.inspection.register.state import DefectState
from sa_yolo.inspection.register.trends import compute_view_homography
from sa_yolo.inspection.registration.association import Associator
from sa_yolo.inspection.survey import Finding, MarkedView, Observation, SurveyImage, compute_digest
from sa_yolo.io.camera import CaptureMetadata, read_camera_metadata
from sa_yolo.io.content_id import compute_content_id
from sa_yolo.io.images import read_header

_MAX_ATTEMPT_COUNT = 4  # further images of a fixed view, whose light may be closer to the marked image's


def serialize_scale_file(path: Path) -> list[dict[str, Any]]:
    """Read a scale file and its images, and return the entries for `add_scale_marks`."""
    return [_serialize_marks(entry, path, is_reviewed=False) for entry in marks.read_scale_file(path)]


def add_scale_marks(register: Register, entries: Sequence[dict[str, Any]]) -> None:
    """Add the new marks of the current survey's results directories, and then `entries`. The last of a view counts."""
    survey = register.current
    known = [(entry.get("image"), entry["points"], entry["points_m"]) for entry in register.scale_marks.values()]
    directories = [survey.report_directory] if survey.is_watch else [path.parent for path in survey.files]
    new_entries = []
    for path in (directory / marks.FILE_NAME for directory in directories if directory):
        try:
            new_entries += [
                _serialize_marks(entry, path, is_reviewed=True)
                for entry in (marks.read_scale_file(path) if path.is_file() else ())
                if entry.image and (entry.image.name, entry.points, entry.points_m) not in known
            ]
        except UserError as error:  # it must not block the report, and with it every decision
            survey.warnings.append(f"A scale is not used. {error}")
    for entry in (*new_entries, *entries):
        time = create_timestamp(max((other.get("time", "") for other in register.scale_marks.values()), default=""))
        register.set_scale_marks(compute_digest(entry["content_id"], entry["is_reviewed"]), entry | {"time": time})


def link_marked_views(register: Register, states: Iterable[DefectState], associator: Associator) -> None:
    """Set the `marked_view` of each listed defect's best image, if it shows a marked view."""
    if not register.scale_marks:
        return
    listed_states = [state for state in states if state.is_listed]
    linker = _ViewLinker(register, associator)
    for observation in {state.finding.best.image: state.finding.best for state in listed_states}.values():
        linker.align_view(observation)
    # A view may have changed too much to match the marked image, but still match the previous survey.
    for pair in (pair for state in listed_states for pair in state.growth_by_survey[-1].pairs):
        if not linker.find_link(pair.later.image) and (link := linker.find_link(pair.earlier.image)):
            pair.later.image.marked_view = link.prepend_homography(
                np.linalg.inv(pair.homography), pair.registration_error
            )
    for image in (state.finding.best.image for state in listed_states):
        image.marked_view = linker.find_link(image)


def list_scale_warnings(findings: Sequence[Finding], has_scale_file: bool) -> list[str]:
    """Return why the scale marks gave `findings` no area in square metres."""
    marked_findings = [finding for finding in findings if finding.best.image.marked_view]
    if has_scale_file and findings and not marked_findings:
        return ["No finding's image registers with an image that --scale marks. Mark an image of this survey's views."]
    defect_ids = [str(item.defect_id) for item in marked_findings if item.area_m2 is None and not item.review.is_closed]
    if not defect_ids:
        return []
    return [
        f"{len(defect_ids):,} finding(s) have no area_m2, because they are above or too near the horizon of the marked "
        f"plane: {format_examples(defect_ids)}. If they lie on that plane, mark four points around them."
    ]


class _ViewLinker:
    def __init__(self, register: Register, associator: Associator) -> None:
        entries = {key: entry for key, entry in reversed(register.scale_marks.items()) if "scene" in entry}
        self._marks_ids = {_deserialize_image(entry): key for key, entry in entries.items()}
        self._aligner = associator.create_reference_aligner(list(self._marks_ids))
        self._view_members: dict[SurveyImage, list[SurveyImage]] = {}
        for survey in register.surveys:
            by_view = defaultdict(list)
            for image in survey.images:
                if image.fixed_view:
                    by_view[image.fixed_view[0]].append(image)
                    self._view_members[image] = by_view[image.fixed_view[0]]

    def align_view(self, observation: Observation) -> None:
        """Register the image of `observation`, or else another one of its fixed view, with a marked image."""
        image = observation.image
        members = self._view_members.get(image, [])
        marked_ids = {reference.content_id for reference in self._marks_ids}
        copies = [member for member in members if member.content_id in marked_ids and member.frame is None]
        for member in dict.fromkeys([image, *copies[:1], *members[:: len(members) // _MAX_ATTEMPT_COUNT + 1]]):
            if result := self._aligner.align_image(member):
                reference, alignment = result
                homography, error = alignment.localize_homography(observation.centre, observation.size)
                link = MarkedView(self._marks_ids[reference], error, homography.ravel().tolist())
                image.marked_view = link.prepend_homography(compute_view_homography(image, member))
                return

    def find_link(self, image: SurveyImage) -> MarkedView | None:
        """Return the link of `image`, or derive it from another image of its fixed view."""
        for member in (image, *self._view_members.get(image, ())):
            if member.marked_view:
                return member.marked_view.prepend_homography(compute_view_homography(image, member))
        return None


def _serialize_marks(entry: ScaleMarks, path: Path, is_reviewed: bool) -> dict[str, Any]:
    """Include the marked image's features, so that no later report needs its file."""
    file = entry.image
    assert file is not None
    if not file.is_file():
        raise UserError(f"{path}: the image {file} does not exist. A relative `image` starts at that file's directory.")
    header = read_header(file)
    entry.check_image_size(header.width, header.height, f"{path}, {file.name}")
    scene = Associator().serialize_scene(SurveyImage(file.name, header.width, header.height, file))
    if scene is None:
        raise UserError(f"{path}: the image {file} cannot be decoded. Mark another one.")
    return entry._asdict() | {
        "image": file.name,
        "size": (header.width, header.height),
        "content_id": compute_content_id(file),
        "capture": read_camera_metadata(file)[0],
        "is_reviewed": is_reviewed,
        "scene": base64.b64encode(scene).decode(),
    }


def _deserialize_image(entry: dict[str, Any]) -> SurveyImage:
    image = SurveyImage(entry["image"], *entry["size"])
    image.content_id, image.capture = entry["content_id"], CaptureMetadata(*entry["capture"])
    image.stored_scene = partial(base64.b64decode, entry["scene"])
    return image
