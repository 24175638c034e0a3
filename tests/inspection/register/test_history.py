"""A defect's state over several surveys."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import sa_yolo
from sa_yolo.reports.builder import refresh_report
from tests.inspection.register.support import (
    BOX,
    LARGE_BOX,
    add_decision,
    draw_scene,
    geotag_image,
    read_findings,
    run_report,
    select_columns,
    write_results,
    write_survey,
)
from tests.inspection.support import read_rows
from tests.support import run_cli

OTHER_BOX = (30.0, 30.0, 60.0, 60.0)


def write_two_views(directory="found-1"):
    write_results(
        directory, {f"in/{name}.jpg": (draw_scene(1, seed), [("oil", BOX)]) for seed, name in enumerate("ab")}
    )


def test_history_has_before_and_after_images_without_earlier_files():
    write_survey(1)
    add_decision("found-1", "flight-1/a.jpg", "accepted", severity="high", note="drips")
    (first,) = run_report(1)
    for name in ("flight-1", "found-1"):
        shutil.rmtree(name)
    write_survey(2, boxes=())
    run_report(2)
    shutil.rmtree("report-1")
    write_survey(3, [("oil", LARGE_BOX)], stain=LARGE_BOX)
    _, worklist = sa_yolo.report("found-3", "report-3", since="report-2")

    (finding,) = worklist.findings
    assert (finding.defect_id, finding.first_seen) == (first["defect_id"], first["first_seen"])
    assert (finding.review.note, finding.size_change) == ("drips", "larger")
    assert finding.area_ratio == pytest.approx(3.06, rel=0.1)
    assert [entry.text.split()[0] for entry in finding.history] == ["First", "Accepted", "Not", "Detected"]
    assert len({path.read_bytes() for path in Path("report-3/crops").iterdir()}) == 3


def test_rejection_lapses_after_gradual_growth():
    boxes = [tuple(np.add(BOX, np.array([-1, -1, 1, 1]) * margin).tolist()) for margin in (0, 2, 4, 7)]
    statuses = []
    for index, box in enumerate(boxes, 1):
        write_survey(index, [("oil", box)])
        if index == 1:
            add_decision("found-1", "flight-1/a.jpg", "rejected")
        statuses += select_columns(run_report(index), "status")
    assert statuses == [("rejected",)] * 3 + [("unchecked",)]


def test_disagreeing_views_show_conflict_severity_and_notes():
    write_two_views()
    add_decision("found-1", "in/a.jpg", "rejected", note="shadow")
    add_decision("found-1", "in/b.jpg", "accepted", severity="high", note="wet")
    (row,) = run_report(1)
    assert (row["status"], row["severity"], row["note"], row["source"]) == (
        "accepted",
        "high",
        "wet; shadow",
        "in/b.jpg",
    )
    assert row["conflict"] == "accepted by tester in in/b.jpg, but rejected by tester in in/a.jpg"


def test_late_decisions_on_earlier_survey_reach_later_report():
    for index in (1, 2, 3):
        write_survey(index, [("oil", BOX)] * (index == 1), scene=index)
        run_report(index)
    add_decision("found-1", "flight-1/a.jpg", "accepted", severity="high")
    add_decision("found-1", "flight-1/a.jpg", "accepted", ("broken", OTHER_BOX), "drawn")
    rows = run_report(3)
    assert select_columns(rows, "class", "severity", "change") == [
        ("oil", "high", "not photographed"),
        ("broken", "", "not photographed"),
    ]
    assert all(row["crop"] for row in rows)
    sa_yolo.update_defects("report-1", rows[0]["defect_id"], "repaired", reviewer="crew")
    assert select_columns(run_report(3), "class") == [("broken",)]


def test_decisions_outlive_their_review_store():
    write_survey(1)
    add_decision("found-1", "flight-1/a.jpg", "accepted", ("broken", OTHER_BOX), "drawn", severity="high")
    expected = run_report(1)
    Path("found-1/review.sqlite").unlink()
    assert run_report(1) == expected


def test_drawn_box_shifts_no_id_and_can_be_deleted():
    write_results("found", {f"in/{scene}.jpg": (draw_scene(scene, 0), [("oil", BOX)]) for scene in (1, 2)})
    sa_yolo.report("found", "found")
    before = select_columns(read_findings("found"), "id", "defect_id", "source")
    add_decision("found", "in/1.jpg", "accepted", ("broken", OTHER_BOX), "drawn")
    refresh_report(Path("found"))
    sa_yolo.report("found", "other")
    for directory in ("found", "other"):
        *rows, drawn = sorted(select_columns(read_findings(directory), "id", "defect_id", "source"))
        assert (rows, drawn[0]) == (before, "3")
        assert drawn[1] in {row["defect_id"] for row in read_rows(f"{directory}/sightings.csv")}
    add_decision("found", "in/1.jpg", "rejected", ("broken", OTHER_BOX), "drawn")
    assert len(refresh_report(Path("found")).findings) == 2


def test_id_of_predict_report_resolves_after_comparison():
    for index in (1, 2):
        write_survey(index)
        sa_yolo.report(f"found-{index}", f"found-{index}")
    (first_id,), (second_id,) = (select_columns(read_findings(f"found-{index}"), "defect_id")[0] for index in (1, 2))
    run_report(1)
    assert select_columns(run_report(2), "defect_id", "merged_ids", "earlier_id") == [(first_id, second_id, "1")]
    (finding,) = sa_yolo.update_defects("report-2", second_id, "repaired", reviewer="crew").findings
    assert (finding.defect_id, finding.review.status) == (first_id, "repaired")


def test_survey_against_its_copy_has_no_change():
    write_two_views()
    sa_yolo.report("found-1", "found-1")
    shutil.copytree("found-1", "found-2")
    for _ in range(2):
        sa_yolo.report("found-2", "found-2", since="found-1")
        assert select_columns(read_findings("found-2"), "change", "size_change") == [("still there", "no clear change")]


def test_rerun_without_since_keeps_earlier_defects():
    write_survey(1)
    write_survey(2, boxes=(), scene=2)
    run_report(1)
    expected = run_report(2)
    sa_yolo.report("found-2", "report-2")
    assert read_findings("report-2") == expected != []


def test_replaced_results_keep_defects_of_same_report_directory():
    for scene, name in enumerate(("oil", "broken")):
        write_results("found", {"latest.jpg": (draw_scene(scene, 0), [(name, BOX)])})
        sa_yolo.report("found", "report")
    actual = select_columns(read_findings("report"), "id", "class", "change")
    assert actual == [("1", "oil", "not photographed"), ("2", "broken", "new")]


@pytest.mark.parametrize("has_content_ids", [True, False])
def test_reused_path_inherits_nothing_from_results_without_report(has_content_ids):
    write_results("found-1", {"latest.jpg": (draw_scene(1, 0), [("oil", BOX)])}, has_content_ids)
    add_decision("found-1", "latest.jpg", "accepted")
    write_results("found-2", {"latest.jpg": (draw_scene(2, 0), [("oil", BOX)])}, has_content_ids)
    sa_yolo.report("found-2", "report", since="found-1")
    actual = select_columns(read_findings("report"), "status", "change")
    assert actual == [("accepted", "not photographed"), ("unchecked", "new")]


def test_equipment_option_applies_to_earlier_survey():
    write_survey(1, [("oil", BOX), ("broken", OTHER_BOX)])
    write_survey(2, boxes=(), scene=2)
    run_report(1)
    assert select_columns(run_report(2, equipment=["broken"]), "class") == [("oil",)]


def test_corrected_classes_change_what_is_a_defect():
    write_survey(1, [("insulator", BOX), ("oil", OTHER_BOX)])
    add_decision("found-1", "flight-1/a.jpg", "accepted", ("insulator", BOX), class_name="broken")
    add_decision("found-1", "flight-1/a.jpg", "accepted", ("oil", OTHER_BOX), class_name="insulator")
    assert select_columns(run_report(1), "class", "priority") == [("broken", "1"), ("insulator", "")]
    write_survey(2, [("broken", BOX)])
    assert select_columns(run_report(2), "class", "change") == [("broken", "still there")]


def test_asset_with_open_earlier_defect_is_not_clear():
    Path("assets.csv").write_text("name,lat,lon\nTower 1,1,1\n")
    for index in (1, 2):
        images = {f"flight-{index}/tower 1/a.jpg": (draw_scene(1, index), [("oil", BOX)] * (index == 1))}
        write_results(f"found-{index}", images)
        run_report(index, assets="assets.csv")
    assert select_columns(read_rows("report-2/assets.csv"), "state", "earlier_defects") == [("earlier defects", "1")]


def test_rejected_finding_does_not_absorb_one_that_was_listed_apart():
    write_results(
        "found-1",
        {f"in/{seed}.jpg": (draw_scene(1, seed), [(name, BOX)]) for seed, name in enumerate(("oil", "broken"))},
    )
    run_report(1)
    add_decision("found-1", "in/0.jpg", "rejected", class_name="broken")
    assert select_columns(run_report(1), "source", "status") == [("in/1.jpg", "unchecked"), ("in/0.jpg", "rejected")]


def write_fixed_camera_survey(index, boxes):
    images = {
        f"day-{index}-{day}.jpg": (draw_scene(1, 10 * index + day, box), [("oil", box)])
        for day, box in enumerate(boxes)
    }
    write_results(f"found-{index}", images)


@pytest.mark.parametrize(
    ("last_box", "expected"), [(BOX, ("rejected", "no clear change")), (LARGE_BOX, ("unchecked", "larger"))]
)
def test_fixed_camera_is_compared_by_its_latest_images(last_box, expected):
    write_fixed_camera_survey(1, [BOX])
    add_decision("found-1", "day-1-0.jpg", "rejected")
    run_report(1)
    write_fixed_camera_survey(2, [BOX] * 4 + [last_box] * 2)
    assert select_columns(run_report(2), "status", "size_change") == [expected]


def test_growth_within_survey_outweighs_rejection_of_earlier_image():
    write_fixed_camera_survey(1, [BOX, BOX, LARGE_BOX])
    add_decision("found-1", "day-1-0.jpg", "rejected")
    assert select_columns(run_report(1), "status", "size_change", "source") == [("unchecked", "larger", "day-1-2.jpg")]


def test_box_over_two_spots_does_not_move_id_to_neighbour():
    left, right = (95.0, 80.0, 135.0, 120.0), BOX
    for index, boxes in enumerate([(left, right), [(*left[:2], *right[2:])], (left, right)], 1):
        write_survey(index, [("oil", box) for box in boxes])
    add_decision("found-1", "flight-1/a.jpg", "rejected", ("oil", left))
    add_decision("found-1", "flight-1/a.jpg", "accepted", ("oil", right))
    first, _, third = (select_columns(run_report(index), "defect_id", "status", "x1") for index in (1, 2, 3))
    assert third == first


def test_several_earlier_reports_are_all_carried_forward():
    for index in (1, 2):
        write_survey(index, scene=index)
        sa_yolo.report(f"found-{index}", f"report-{index}")
    write_survey(3, scene=1)
    run_cli("report", "found-3", "--out=all", "--since=report-1", "--since=report-2")
    assert sorted(select_columns(read_findings("all"), "change")) == [("not photographed",), ("still there",)]


def test_since_results_includes_their_neighbouring_report_and_its_assets():
    Path("assets.csv").write_text("name,lat,lon\nTower 1,46.5,7.25\n")
    for index in (1, 2):
        write_survey(index)
        geotag_image(f"flight-{index}/a.jpg")
    (row,) = run_report(1, assets="assets.csv")
    sa_yolo.update_defects("report-1", row["defect_id"], severity="high", reviewer="a")
    for since in ("found-1", None):
        sa_yolo.report("found-2", "report-2", since=since)
        assert select_columns(read_findings("report-2"), "severity", "asset") == [("high", "Tower 1")]


def test_since_later_survey_warns():
    for index, month in ((1, 4), (2, 2)):
        write_survey(index)
        geotag_image(f"flight-{index}/a.jpg", capture_time=f"2026:0{month}:01 10:00:00")
    _, worklist = sa_yolo.report("found-2", "report", since="found-1")
    assert "found-1 is from 2026-04-01" in worklist.survey.warnings[-1]
