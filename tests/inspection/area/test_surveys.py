"""Area and growth in reports of synthetic surveys."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import sa_yolo
from benchmarks.findings import growth
from sa_yolo.core.errors import UserError
from sa_yolo.core.polygons import compute_polygon_area, compute_polygon_bounds, project_polygons, serialize_polygons
from tests.inspection.area.support import (
    SIZE,
    create_rectangle,
    create_stain,
    create_view,
    serialize_mask,
    write_mask_survey,
    write_scale_file,
)
from tests.inspection.register.support import add_decision, read_findings, run_report, select_columns, write_survey
from tests.inspection.support import read_rows
from tests.support import run_cli

STAIN_AREA = compute_polygon_area([create_stain()])
FIXED_VIEW = create_view()


def report_finding(index, **options):
    since = f"report-{index - 1}" if index > 1 else None
    (finding,) = sa_yolo.report(f"found-{index}", f"report-{index}", since=since, **options)[1].findings
    return finding


def write_stain_survey(index, factor=1.0, view=FIXED_VIEW):
    write_mask_survey(index, [([create_stain(factor)], view)])


def replace_detection(index, box):
    path = Path(f"found-{index}/detections.json")
    content = json.loads(path.read_text())
    content["images"][0]["boxes"] = [box]
    path.write_text(json.dumps(content))


def add_stain_decision(index, status, **changes):
    detection = ("oil", tuple(serialize_mask([create_stain()])["xyxy"]))
    add_decision(f"found-{index}", f"flight-{index}/0.jpg", status, detection, **changes)


@pytest.mark.parametrize(("factor", "expected"), [(1, "no clear change"), (1.4, "larger"), (0.6, "smaller")])
def test_growth_is_measured_through_registration_from_register_alone(factor, expected):
    view = create_view(1.3, 20, (15, -10))
    write_stain_survey(1)
    assert report_finding(1).area_px == pytest.approx(STAIN_AREA, rel=1e-3)
    for directory in ("found-1", "flight-1"):
        shutil.rmtree(directory)
    write_stain_survey(2, factor, view)
    finding = report_finding(2)
    assert (finding.size_change, finding.area_ratio) == (expected, pytest.approx(factor, rel=0.03))
    assert ("grown" in finding.priority_reason) == (factor > 1)
    expected_areas = np.array([1, factor]) * STAIN_AREA * 1.3**2
    assert [sample.area.value for sample in finding.area_series] == pytest.approx(expected_areas, rel=0.03)
    expected_bounds = compute_polygon_bounds(project_polygons([create_stain()], view))
    assert compute_polygon_bounds(finding.earlier_region.polygons) == pytest.approx(expected_bounds, abs=3)
    (row,) = read_findings("report-2")
    assert float(row["area_ratio_low"]) < factor < float(row["area_ratio_high"])
    assert (row["area_kind"], row["area_m2"]) == ("mask", "")


def test_slow_growth_accumulates_in_priority():
    for index, factor in enumerate((1, 1.1, 1.21, 1.33), 1):
        write_stain_survey(index, factor)
        finding = report_finding(index)
    assert finding.size_change == "no clear change"
    assert "grown to 1.3 times" in finding.priority_reason


@pytest.mark.parametrize(
    ("stain_factor", "mask_factor", "expected"), [(1, 1.5, "no clear change"), (1.5, 1.2, "larger")]
)
def test_pixels_correct_inaccurate_mask(stain_factor, mask_factor, expected):
    write_stain_survey(1)
    run_report(1)
    write_stain_survey(2, stain_factor)
    replace_detection(2, serialize_mask([create_stain(mask_factor)]))
    finding = report_finding(2)
    assert (finding.size_change, finding.area_ratio) == (expected, pytest.approx(stain_factor, rel=0.1))
    assert finding.area_ratio_interval[1] > 0.98 * max(stain_factor, mask_factor)


def test_masks_alone_are_compared_without_contrast():
    for index, factor in ((1, 1), (2, 1.5)):
        write_mask_survey(index, [([], FIXED_VIEW)])
        replace_detection(index, serialize_mask([create_stain(factor)]))
        finding = report_finding(index)
    assert (finding.size_change, finding.area_ratio) == ("larger", pytest.approx(1.5, rel=0.01))


def test_mask_is_not_compared_with_earlier_box():
    write_stain_survey(1)
    replace_detection(1, {"class": "oil", "xyxy": serialize_mask([create_stain()])["xyxy"]})
    (row,) = run_report(1)
    assert (row["area_kind"], row["area_px_low"]) == ("box", "")
    assert float(row["area_px"]) > 1.5 * STAIN_AREA
    write_stain_survey(2)
    assert select_columns(run_report(2), "area_kind", "area_ratio", "size_change") == [
        ("mask", "1.0", "no clear change")
    ]


def test_late_correction_of_earlier_polygon_changes_ratio():
    for index in (1, 2):
        write_stain_survey(index)
        assert report_finding(index).size_change != "larger"
    add_stain_decision(1, "accepted", polygons=serialize_polygons([create_stain(0.5)]), polygons_made_by="person")
    assert report_finding(2).area_ratio == pytest.approx(2, rel=0.01)
    assert report_finding(1).area_px == pytest.approx(STAIN_AREA / 2, rel=0.01)


def test_leak_that_splits_or_joins_keeps_its_area():
    whole = [create_rectangle(200, 200, 440, 280)]
    parts = [create_rectangle(200, 200, 340, 280), create_rectangle(344, 200, 440, 280)]
    for index, rings in enumerate((whole, parts, whole, whole, parts[:1]), 1):
        write_mask_survey(index, [(rings, FIXED_VIEW)])
    run_report(1)
    assert select_columns(run_report(2), "change", "size_change") == [("still there", "no clear change")] * 2
    expected = {("still there", "no clear change"), ("joined another", "")}
    for index in (3, 4):
        assert set(select_columns(run_report(index), "change", "size_change")) == expected
    assert sorted(select_columns(run_report(5), "change")) == [("not seen again",), ("still there",)]


def test_leak_at_border_is_lower_bound():
    write_stain_survey(1)
    run_report(1)
    write_stain_survey(2, view=create_view(shift=(0, 225)))
    columns = ("area_kind", "area_px_high", "area_ratio_high", "size_change")
    assert select_columns(run_report(2), *columns) == [("partial mask", "", "", "no clear change")]


@pytest.mark.parametrize(("factors", "expected"), [((1, 1, 1.2, 1.5), "larger"), ((1.5, 1.5, 1.2, 1), "smaller")])
def test_shaking_fixed_camera_has_metric_series(factors, expected):
    views = [create_view(1 + index / 50, index / 2, (3 * index, -2 * index)) for index in range(4)]
    write_mask_survey(1, [([create_stain(factor)], view) for factor, view in zip(factors, views, strict=True)])
    finding = report_finding(1, scale=write_scale_file())
    expected_areas = np.multiply(factors, STAIN_AREA / 1e4)
    assert [sample.area.value for sample in finding.area_series] == pytest.approx(expected_areas, rel=0.02)
    assert (finding.size_change, finding.area_ratio) == (expected, pytest.approx(factors[-1] / factors[0], rel=0.02))
    assert min(abs(finding.area_m2 / expected_areas[-2:] - 1)) < 0.02


def test_marked_scale_is_carried_to_later_surveys_until_replaced(capsys):
    write_stain_survey(1)
    run_cli("report", "found-1", "--out", "report-1", "--scale", write_scale_file())
    assert report_finding(1).area_m2 == pytest.approx(STAIN_AREA / 1e4, rel=1e-3)
    for directory in ("found-1", "flight-1"):
        shutil.rmtree(directory)
    write_stain_survey(2, 1.5, create_view(1.2, 10))
    assert report_finding(2).area_m2 == pytest.approx(1.5 * STAIN_AREA / 1e4, rel=0.03)
    run_cli("defects", "report-2")
    assert "mask of 1.8 m², 1." in capsys.readouterr().out
    assert json.loads(Path("report-2/findings.geojson").read_text())["features"][0]["properties"]["area_m2"] > 1.7

    write_scale_file("../flight-2/0.jpg", "found-2/scale.yaml", width_m=8)  # as the review page does
    finding = report_finding(2)
    assert finding.area_m2 == pytest.approx(2 * finding.area_px / 1e4)


@pytest.mark.parametrize("since", [None, "report-1"])
def test_late_scale_marks_of_earlier_survey_reach_later_report(since):
    for index in (1, 2):
        write_stain_survey(index)
        assert report_finding(index).area_m2 is None
    for width_m in (4, 8):
        report_finding(1, scale=write_scale_file(width_m=width_m))
        (finding,) = sa_yolo.report("found-2", "report-2", since=since)[1].findings
        assert finding.area_m2 == pytest.approx(width_m / 4 * STAIN_AREA / 1e4, rel=0.01)


def test_corrected_scale_is_not_reverted_by_another_register():
    write_stain_survey(1)
    sa_yolo.report("found-1", "found-1", scale=write_scale_file())
    report_finding(1, scale=write_scale_file(width_m=8))
    assert report_finding(1).area_m2 == pytest.approx(2 * STAIN_AREA / 1e4, rel=0.01)
    write_stain_survey(2)
    report_finding(2, scale=write_scale_file(width_m=12))
    assert report_finding(2).area_m2 == pytest.approx(3 * STAIN_AREA / 1e4, rel=0.01)


def test_scale_of_another_view_is_not_applied():
    write_stain_survey(2)
    write_survey(1)
    _, worklist = sa_yolo.report("found-1", "report-1", scale=write_scale_file("flight-2/0.jpg"))
    assert worklist.findings[0].area_m2 is None
    assert "--scale" in worklist.survey.warnings[-1]


def test_finding_above_marked_horizon_is_named_in_warning():
    write_stain_survey(1)
    points = [[300, 360], [340, 360], [500, 460], [140, 460]]
    Path("scale.yaml").write_text(f"scales:\n- {{image: flight-1/0.jpg, points: {points}, size_m: [2, 3]}}")
    _, worklist = sa_yolo.report("found-1", "report-1", scale="scale.yaml")
    assert worklist.findings[0].area_m2 is None
    assert f"horizon of the marked plane: {worklist.findings[0].defect_id}" in worklist.survey.warnings[-1]


@pytest.mark.parametrize(("image", "expected"), [("missing.jpg", "does not exist"), ("flight-1/a.jpg", "is outside")])
def test_scale_with_unusable_image_is_refused(image, expected):
    write_survey(1)
    with pytest.raises(UserError, match=rf"scale\.yaml.*{expected}"):
        sa_yolo.report("found-1", "report-1", scale=write_scale_file(image))
    assert not Path("report-1").exists()


def test_growth_benchmark_reports_enlarged_stain_only():
    write_stain_survey(1)
    Path("data/labels/val").mkdir(parents=True)
    shutil.copytree("flight-1", "data/images/val")
    Path("data/labels/val/0.txt").write_text(" ".join(["0", *map(str, (create_stain() / SIZE).ravel())]))
    Path("data/data.yaml").write_text("val: images/val\nnames: [oil]")
    growth.main(["data", "--split=val", "--out=out"])
    rows = select_columns(read_rows("out/growth.csv"), "factor", "matched", "larger")
    assert rows == [("1", "True", "False")] * 2 + [("1.5", "True", "True")] * 2
