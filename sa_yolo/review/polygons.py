"""Keep a reviewed box's polygons consistent with its corners, and record who made them."""

from dataclasses import replace

import numpy as np

from sa_yolo.core.errors import UserError
from sa_yolo.core.polygons import (
    compute_polygon_area,
    compute_polygon_bounds,
    deserialize_polygons,
    serialize_polygons,
    transform_polygons,
)
from sa_yolo.review.dataset import BoxProposal
from sa_yolo.storage.review_records import Box, BoxDecision, JsonRings

_BOUNDS_TOLERANCE_PIXELS = 0.5


def update_polygons(previous: BoxDecision, edited: BoxDecision, proposal: BoxProposal | None) -> BoxDecision:
    """Return `edited` with the polygons to store.

    Args:
        previous: The box before the edit, with its resolved polygons.
        edited: The requested state. If its `polygons` are None, the previous ones follow the box.
        proposal: The detection or label, unless the box was drawn.

    Raises:
        UserError: If new polygons have no area or extend beyond the box.
    """
    polygons, made_by = edited.polygons, edited.polygons_made_by or "person"
    if polygons is None and edited.xyxy == previous.xyxy:
        polygons, made_by = previous.polygons, previous.polygons_made_by or "person"
    elif polygons is None:
        polygons, made_by = _map_polygons(previous.polygons or [], previous.xyxy, edited.xyxy), "person"
    if proposal and proposal.polygons and (polygons, edited.xyxy) == (proposal.polygons, proposal.xyxy):
        if proposal.origin == "label":  # the dataset stays the source of an unchanged label's polygons
            return replace(edited, polygons=None, polygons_made_by=None)
        made_by = "model"
    elif edited.polygons:
        _validate_polygons(edited.polygons, edited.xyxy)
    if not polygons:
        return replace(edited, polygons=[] if proposal and proposal.polygons else None, polygons_made_by=None)
    return replace(edited, polygons=polygons, polygons_made_by=made_by)


def _map_polygons(polygons: JsonRings, source: Box, target: Box) -> JsonRings:
    """Apply the translation and scaling that map the box `source` to `target`."""
    (source_start, source_end), (start, end) = np.reshape(source, (2, 2)), np.reshape(target, (2, 2))
    scale = (end - start) / np.maximum(source_end - source_start, 1e-6)
    rings = transform_polygons(deserialize_polygons(polygons), scale, start - source_start * scale)
    return serialize_polygons([ring.clip(start, end) for ring in rings])


def _validate_polygons(polygons: JsonRings, xyxy: Box) -> None:
    rings = deserialize_polygons(polygons)
    overshoot = (compute_polygon_bounds(rings) - xyxy) * (-1, -1, 1, 1)
    if overshoot.max() > _BOUNDS_TOLERANCE_PIXELS or not compute_polygon_area(rings):
        raise UserError(f"A polygon needs a positive area inside its box {xyxy}.")
