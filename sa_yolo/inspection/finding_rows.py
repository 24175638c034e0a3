"""A finding as a flat record: a row of findings.csv, and an element of `Worklist.unseen`."""

from collections.abc import Sequence
from typing import Any

from sa_yolo.inspection.survey import Finding, Observation

BOX_COLUMNS = ("x1", "y1", "x2", "y2")
# Append new columns, so that consumers that index columns by position keep working.
FINDING_COLUMNS = (
    *("id", "class", "score", "crop", "source", *BOX_COLUMNS),
    *("time", "latitude", "longitude", "altitude"),
    *("frame", "seconds", "first_seconds", "last_seconds", "frames_seen"),
    *("model", "altitude_kind", "height_above_takeoff", "page"),
    *("asset", "piece", "sightings", "status", "severity", "note", "reviewed_by", "reviewed_at"),
    *("position_kind", "uncertainty_m", "width_m", "height_m", "size_uncertainty_m"),
    *("camera_latitude", "camera_longitude", "change", "size_change", "earlier_id"),
    *("defect_id", "first_seen", "last_seen", "priority", "priority_reason", "area_ratio", "conflict", "merged_ids"),
    *("area_px", "area_px_low", "area_px_high", "area_kind", "area_m2", "area_m2_low", "area_m2_high", "scale_kind"),
    *("area_ratio_low", "area_ratio_high"),
)

Row = dict[str, Any]


def build_finding_row(finding: Finding) -> Row:
    best = finding.best
    image = best.image
    position = finding.position
    review = finding.review
    row: Row = {column: getattr(image.capture, column, None) for column in FINDING_COLUMNS} | build_box_cells(
        best.corrected_box
    )
    row |= {
        "id": finding.id,
        "class": finding.class_name,
        "score": get_rounded_score(best),
        "source": image.source,
        "page": image.page,
        "model": image.model,
        "asset": finding.asset,
        "piece": finding.equipment and f"{finding.equipment.class_name} {finding.equipment.id}",
        "sightings": len(finding.observations),
        "status": review.status,
        "severity": review.severity,
        "note": review.note or None,
        "reviewed_by": review.who or None,
        "reviewed_at": review.time or None,
        "latitude": position.latitude,
        "longitude": position.longitude,
        "position_kind": position.kind,
        "uncertainty_m": position.uncertainty,
        "width_m": position.width,
        "height_m": position.height,
        "size_uncertainty_m": position.size_uncertainty,
        "camera_latitude": image.capture.latitude,
        "camera_longitude": image.capture.longitude,
        "change": finding.change,
        "size_change": finding.size_change,
        "earlier_id": finding.earlier_id,
        "defect_id": finding.defect_id,
        "first_seen": finding.first_seen,
        "last_seen": finding.last_seen,
        "priority": finding.priority,
        "priority_reason": finding.priority_reason,
        "area_ratio": finding.area_ratio,
        "conflict": review.conflict or None,
        "merged_ids": " ".join(finding.merged_ids) or None,
        "area_kind": finding.area_kind,
        "scale_kind": finding.scale_kind,
    }
    for name, area in (("area_px", finding.area), ("area_m2", finding.metric_area or (None,) * 3)):
        row |= zip((name, f"{name}_low", f"{name}_high"), map(round_area, area), strict=True)
    interval = finding.area_ratio_interval or (None, None)
    row["area_ratio_low"], row["area_ratio_high"] = (bound and round(bound, 3) for bound in interval)
    if image.frame is not None:
        times = [
            observation.image.seconds or 0.0
            for observation in finding.observations
            if observation.image.source == image.source
        ]
        row |= {"frame": image.frame, "seconds": image.seconds, "frames_seen": len(times)}
        row |= {"first_seconds": min(times), "last_seconds": max(times)}
    return row


def round_area(value: float | None) -> float | None:
    """Round to 4 significant digits or, from 100, to one decimal."""
    return value and (round(value, 1) if value >= 100 else float(f"{value:.4g}"))


def format_square_metres(area: float) -> str:
    return f"{area:.2g} m²" if area < 99.5 else f"{area:.0f} m²"


def get_rounded_score(observation: Observation) -> float | None:
    return None if observation.score is None else round(observation.score, 4)


def build_box_cells(box: Sequence[float]) -> Row:
    return {name: round(value, 1) for name, value in zip(BOX_COLUMNS, box, strict=True)}
