"""The polygons and the area series of a finding, as the report page's data."""

import math
from typing import Any

from sa_yolo.core.polygons import Rings, serialize_polygons, simplify_polygons
from sa_yolo.core.sampling import select_evenly
from sa_yolo.inspection.finding_rows import round_area
from sa_yolo.inspection.image_groups import parse_source_path
from sa_yolo.inspection.survey import AreaSample, Finding, Observation

_MAX_SAMPLE_COUNT = 200
_TOLERANCE = 0.004  # of a simplified polygon, as a fraction of its box's side


def serialize_view_polygons(finding: Finding, observation: Observation) -> dict[str, Any]:
    """Return the `polygons` and the `earlier` polygons of a view, where it has them."""
    region, earlier = observation.region, finding.earlier_region

    def serialize_rings(rings: Rings) -> list[list[list[float]]]:
        return serialize_polygons(simplify_polygons(rings, _TOLERANCE * math.sqrt(region.box_area)), 1)

    view: dict[str, Any] = {"polygons": serialize_rings(region.polygons or [])} if region.is_mask else {}
    if earlier and earlier.observation is observation:
        view["earlier"] = {"polygons": serialize_rings(earlier.polygons), "time": earlier.time}
    return view


def serialize_area_series(finding: Finding) -> dict[str, Any]:
    """Return the `series` of a finding that has several samples. A long one is subsampled evenly."""
    series = finding.area_series
    if len(series) < 2:
        return {}
    return {"series": list(map(_serialize_sample, select_evenly(series, _MAX_SAMPLE_COUNT)))}


def _serialize_sample(sample: AreaSample) -> dict[str, Any]:
    image = sample.observation.image
    source = parse_source_path(image.source).name + (f" {image.seconds:.1f} s" if image.seconds is not None else "")
    bounds = {name: round_area(value) for name, value in sample.area._asdict().items()}
    return {"time": sample.time, "source": source} | bounds
