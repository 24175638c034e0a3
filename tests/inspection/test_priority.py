"""The order of the worklist."""

from pathlib import Path

import pytest

from sa_yolo.core.errors import UserError
from sa_yolo.inspection.asset_files import Asset
from sa_yolo.inspection.assets import AssetIndex
from sa_yolo.inspection.priority import rank_findings, read_priority_rules
from sa_yolo.inspection.survey import Finding, FindingReview, Observation, SurveyImage


def create_finding(side=20, score=0.5, status="unchecked", severity=None, **fields):
    observation = Observation(SurveyImage("a.jpg", 640, 360), "oil", (0, 0, side, side), score)
    return Finding(1, [observation], FindingReview(status, severity=severity), **fields)


def rank(findings, path=None):
    assets = AssetIndex([Asset("Tower 1", (1, 1), criticality=3)], [])
    rank_findings(findings, assets, read_priority_rules(path))
    return [finding.priority for finding in findings]


def test_each_rule_outranks_all_later_ones():
    advantages = [
        ({"severity": "medium"}, "medium severity"),
        ({"growth": 2.0}, "grown to 2.0 times"),
        ({"side": 80}, "2.8% of the image"),
        ({"age": 2, "first_seen": "2026-05-04T10:00:00"}, "2 survey(s) ago, on 2026-05-04"),
        ({"asset": "Tower 1"}, "criticality 3"),
        ({"status": "accepted"}, "accepted"),
        ({"score": 0.9}, "score 0.90"),
    ]
    for index, (advantage, reason) in enumerate(advantages):
        later = {name: value for fields, _ in advantages[index + 1 :] for name, value in fields.items()}
        findings = [create_finding(**later), create_finding(**advantage)]
        assert rank(findings) == [2, 1]
        assert reason in findings[1].priority_reason


def test_closed_defects_have_no_priority():
    assert rank([create_finding(status=status) for status in ("rejected", "repaired", "unchecked")]) == [None, None, 1]


def test_rules_file_changes_order():
    Path("rules.yaml").write_text("order: [score]\n")
    assert rank([create_finding(severity="high"), create_finding(score=0.9)], Path("rules.yaml")) == [2, 1]


@pytest.mark.parametrize(
    "text", ["order: [colour]", "order: size", "weights: 1", "band_ratio: 1", "severities: [high]", "[", ""]
)
def test_invalid_rules_file_is_refused(text):
    Path("rules.yaml").write_text(text)
    with pytest.raises(UserError, match=r"--priority rules\.yaml must be YAML"):
        read_priority_rules(Path("rules.yaml"))
