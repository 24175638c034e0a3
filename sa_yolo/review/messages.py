"""Serialize and parse the JSON messages between the page and the server."""

import json
import math
from collections.abc import Callable
from typing import Any, get_args

from aiohttp import web

from sa_yolo.core.errors import UserError
from sa_yolo.core.polygons import deserialize_polygons, serialize_polygons
from sa_yolo.drawing.boxes import get_class_color
from sa_yolo.review.assistant import SegmentTarget
from sa_yolo.review.dataset import ReviewImage
from sa_yolo.review.defects import DefectContext
from sa_yolo.review.session import BoxEdit, CheckEdit, ReviewSession
from sa_yolo.segmentation.segmenter import Prompt
from sa_yolo.storage.review_records import MAX_NOTE_LENGTH, SEVERITIES, Author, Box, DecisionStatus, JsonRings

_MAX_KEY_LENGTH = 400
_MAX_PROMPT_POINTS = 50
_MAX_VERTEX_COUNT = 100_000
_MAX_OTHER_DECISIONS = 10  # a defect in a video has a view in each frame


def serialize_overview(session: ReviewSession) -> dict[str, Any]:
    """Return the state that is common to all images."""
    return {
        "kind": session.dataset.kind,
        "directory": str(session.dataset.directory),
        "reviewer": session.reviewer,
        "classes": [
            {"name": name, "colour": get_class_color(label), "isEditable": name not in session.dataset.class_names}
            for label, name in enumerate(session.class_names)
        ],
        "severities": SEVERITIES,
        "maxNoteLength": MAX_NOTE_LENGTH,
        "imageCount": len(session.dataset.images),
        "checkedCount": session.count_checked_images(),
    }


def serialize_image(session: ReviewSession, image: ReviewImage) -> dict[str, Any]:
    """Return one image's current boxes and revision, together with the overview."""
    proposals = {proposal.key: proposal for proposal in image.proposals}
    boxes = []
    for box in session.list_boxes(image):
        state = {"key": box.key, "revision": box.revision, "status": box.status, "class": box.class_name}
        state |= {"xyxy": box.xyxy, "severity": box.severity, "note": box.note}
        state |= {"origin": box.origin, "madeBy": box.made_by, "who": box.who, "time": box.time}
        state |= {"polygons": box.polygons or [], "polygonsMadeBy": box.polygons_made_by}
        if box.key in proposals:
            state |= {"score": proposals[box.key].score, "reason": proposals[box.key].reason}
        if context := session.get_defect_context(image, box):
            state["defect"] = _serialize_defect(context)
        boxes.append(state)
    review = session.get_review(image)
    return {
        "title": image.title,
        "width": image.width,
        "height": image.height,
        "revision": session.get_revision(image),
        "checked": review.is_checked,
        "checkRevision": review.check_revision,
        "uncheckedClasses": review.list_unchecked_classes(session.class_names),
        "boxes": boxes,
        "overview": serialize_overview(session),
    }


def _serialize_defect(context: DefectContext) -> dict[str, Any]:
    decisions = [
        {"title": image.title, "status": box.status, "severity": box.severity, "note": box.note, "who": box.who}
        for image, box in sorted(context.other_decisions, key=lambda pair: pair[1].status != "rejected")
        if box.status != "unchecked" or box.severity or box.note
    ]
    return {
        "id": context.defect.defect_id,
        "findingId": context.defect.finding_id,
        "viewCount": len(context.defect.views),
        "otherDecisions": decisions[:_MAX_OTHER_DECISIONS],
        "inheritedStatus": context.inherited_status,
        "impliedStatus": context.implied_status,
    }


async def read_field[Value](request: web.Request, name: str, parse: Callable[[Any], Value]) -> Value:
    """Return the field `name` of the request's JSON object, as `parse` validates it."""
    try:
        return parse(json.loads(await request.read())[name])
    except UserError:
        raise
    except (ValueError, LookupError, TypeError, OverflowError):
        raise UserError(f'Invalid request: expected a JSON object with a valid "{name}".') from None


def parse_check_edit(payload: Any) -> CheckEdit | None:
    """Parse the change to the checked mark in an edit, if there is one. The caller sets its `file`."""
    if "checked" not in payload:
        return None
    class_names = [parse_text(name, _MAX_KEY_LENGTH) for name in payload["classes"]] if "classes" in payload else None
    return CheckEdit(int(payload["revision"]), None, class_names)


def parse_box_edit(payload: Any) -> BoxEdit:
    """Parse and validate one box from the page. Validation is strict, because other commands read the store."""
    edit = BoxEdit(
        parse_text(payload["key"], _MAX_KEY_LENGTH),
        int(payload["revision"]),
        payload["status"],
        parse_text(payload["class"], _MAX_KEY_LENGTH),
        _parse_box(payload["xyxy"]),
        payload.get("severity"),
        parse_text(payload.get("note", ""), MAX_NOTE_LENGTH),
        _parse_polygons(payload["polygons"]) if "polygons" in payload else None,
        payload.get("polygonsMadeBy"),
    )
    has_valid_enums = edit.status in get_args(DecisionStatus) and edit.severity in (None, *SEVERITIES)
    if not (has_valid_enums and edit.polygons_made_by in (None, *get_args(Author))):
        raise ValueError
    return edit


def parse_segment_target(payload: Any, images: list[ReviewImage]) -> SegmentTarget:
    if (image_index := int(payload["imageIndex"])) < 0:
        raise IndexError
    return SegmentTarget(images[image_index], _parse_box(payload["region"]), payload["isObject"] is True)


def parse_prompt(payload: Any) -> Prompt:
    box = None if payload["box"] is None else _parse_box(payload["box"])
    points = tuple((float(x), float(y), is_positive is True) for x, y, is_positive in payload["points"])
    if len(points) > _MAX_PROMPT_POINTS:
        raise UserError(f"An object takes at most {_MAX_PROMPT_POINTS} clicks. Edit its vertices instead.")
    if not (box or points) or not all(math.isfinite(x + y) for x, y, _ in points):
        raise ValueError
    return Prompt(box, points)


def _parse_box(payload: Any) -> Box:
    x1, y1, x2, y2 = map(float, payload)
    if not math.isfinite(x1 + y1 + x2 + y2):
        raise ValueError
    return x1, y1, x2, y2


def _parse_polygons(payload: Any) -> JsonRings:
    if (vertex_count := sum(map(len, payload))) > _MAX_VERTEX_COUNT:
        raise UserError(f"The polygon has {vertex_count:,} vertices, and the limit is {_MAX_VERTEX_COUNT:,}.")
    return serialize_polygons(deserialize_polygons(payload))


def parse_text(payload: Any, max_length: int) -> str:
    """Validate a string from the page, and replace its lone surrogates."""
    if not isinstance(payload, str):
        raise TypeError
    if len(payload) > max_length:
        raise UserError(f"The text has {len(payload):,} characters, and the limit is {max_length:,}. Shorten it.")
    return payload.encode(errors="replace").decode()  # JSON allows lone surrogates, and SQLite does not
