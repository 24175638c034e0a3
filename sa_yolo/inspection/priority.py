"""Rank open defects, and say why each ranks where it does."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import yaml

from sa_yolo.core.errors import UserError
from sa_yolo.inspection.assets import AssetIndex
from sa_yolo.inspection.finding_rows import format_square_metres
from sa_yolo.inspection.survey import Finding

_DEFAULTS_PATH = Path(__file__).with_name("priority.yaml")


class PriorityRules(NamedTuple):
    """The settings of priority.yaml."""

    order: Sequence[str]
    severities: Sequence[str]
    band_ratio: float


class _Rating(NamedTuple):
    value: float  # a higher value ranks first
    reason: str = ""


def read_priority_rules(path: Path | None = None) -> PriorityRules:
    """Return the default rules, with the keys of the YAML file at `path` replaced."""
    defaults = PriorityRules(**yaml.safe_load(_DEFAULTS_PATH.read_bytes()))
    if path is None:
        return defaults
    try:
        rules = defaults._replace(**yaml.safe_load(path.read_bytes()))
        is_valid = set(rules.order) <= set(defaults.order) and sorted(rules.severities) == sorted(defaults.severities)
        if is_valid and 1 < rules.band_ratio < math.inf:
            return rules
    except OSError as error:
        raise UserError(f"Cannot read --priority {path} ({error.strerror}).") from None
    except (yaml.YAMLError, TypeError, ValueError):
        pass
    raise UserError(
        f"--priority {path} must be YAML with only these keys: `order`, a list from {', '.join(defaults.order)}; "
        f"`severities`, a list of {', '.join(defaults.severities)} in any order; and `band_ratio`, a number above 1."
    )


def rank_findings(findings: Sequence[Finding], assets: AssetIndex, rules: PriorityRules) -> None:
    """Set the `priority` and the `priority_reason` of each of `findings` that is open."""
    open_findings = [finding for finding in findings if not finding.review.is_closed]
    size_ratings = _rate_sizes(open_findings, rules.band_ratio)
    sort_keys = {}
    for finding, size_rating in zip(open_findings, size_ratings, strict=True):
        ratings = _rate_finding(finding, assets.get_criticality(finding.asset), rules, size_rating)
        sort_keys[finding] = [*(-ratings[name].value for name in rules.order), finding.id]
        finding.priority_reason = "; ".join(filter(None, (ratings[name].reason for name in rules.order))) or None
    for rank, finding in enumerate(sorted(open_findings, key=sort_keys.__getitem__), 1):
        finding.priority = rank


def _rate_finding(
    finding: Finding, criticality: float | None, rules: PriorityRules, size_rating: _Rating
) -> dict[str, _Rating]:
    severity = finding.review.severity or "unrated"
    score = finding.best.score
    age_text = f"first seen {finding.age} survey(s) ago, on {(finding.first_seen or '')[:10]}"
    return {
        "severity": _Rating(-rules.severities.index(severity), f"{severity} severity"),
        "growth": _rate_growth(finding, rules.band_ratio),
        "size": size_rating,
        "age": _Rating(finding.age, age_text if finding.age else ""),
        "criticality": _Rating(-math.inf)
        if criticality is None
        else _Rating(criticality, f"criticality {criticality:g}"),
        "status": _Rating(1, "accepted") if finding.review.status == "accepted" else _Rating(0),
        "score": _Rating(1) if score is None else _Rating(score, f"score {score:.2f}"),
    }


def _rate_growth(finding: Finding, band_ratio: float) -> _Rating:
    factor = max(finding.growth, finding.area_ratio or 1)
    if finding.growth > finding.growth_margin or (finding.area_ratio and finding.size_change == "larger"):
        return _Rating(1 + math.floor(math.log(factor, band_ratio)), f"grown to {factor:.1f} times its area")
    return _Rating(1, "detected after it was marked as repaired") if finding.change == "reopened" else _Rating(0)


def _rate_sizes(findings: Sequence[Finding], band_ratio: float) -> list[_Rating]:
    """Rate by a measure that every finding has, because masks and boxes, or metres and pixels, are not comparable."""
    regions = [finding.best.region for finding in findings]
    mask_count = sum(region.is_mask for region in regions)
    noun = "area" if mask_count == len(findings) else "box"
    areas = [finding.area_m2 or 0 for finding in findings]
    if noun == "box" and (mask_count or all(finding.position.width for finding in findings)):
        areas = [(finding.position.width or 0) * (finding.position.height or 0) for finding in findings]
    if all(areas):
        reasons = [f"{noun} of {format_square_metres(area)}" for area in areas]
    else:
        areas = [
            (item.area.value if noun == "area" else item.box_area) / math.prod(item.image_size) for item in regions
        ]
        reasons = [f"{noun} of {min(100 * area, 99):.2g}% of the image" for area in areas]
    bands = (math.floor(math.log(max(area, 1e-12), band_ratio)) for area in areas)
    return list(map(_Rating, bands, reasons))
