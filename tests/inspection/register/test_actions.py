"""`sa-yolo defects`."""

import shutil
from datetime import date
from pathlib import Path

import pytest

import sa_yolo
from tests.inspection.register.support import (
    BOX,
    add_decision,
    draw_scene,
    geotag_image,
    read_files,
    read_findings,
    run_report,
    select_columns,
    write_results,
    write_survey,
)
from tests.support import run_cli, run_failing_cli


def write_views(scenes):
    """Report one image of each of `scenes`, and return the defect ids."""
    images = {f"{index}.jpg": (draw_scene(scene, index), [("oil", BOX)]) for index, scene in enumerate(scenes)}
    write_results("found-1", images)
    return [row["defect_id"] for row in run_report(1)]


def test_defects_lists_and_shows_history_without_writing(capsys):
    (defect_id,) = write_views([1])
    run_cli(
        "defects", "report-1", defect_id.lower().replace("-", ""), "--severity=high", "--note=drips", "--reviewer=a"
    )
    before = read_files("report-1")
    capsys.readouterr()
    run_cli("defects", "report-1")
    assert capsys.readouterr().out.startswith(f"1. {defect_id} oil: ")
    run_cli("defects", "report-1", defect_id)
    assert "Edited by a: severity high; drips" in capsys.readouterr().out
    assert read_files("report-1") == before


def test_carried_defect_is_closed_with_report_directory_alone():
    write_survey(1)
    add_decision("found-1", "flight-1/a.jpg", "accepted")
    run_report(1)
    write_survey(2, boxes=(), scene=2)
    (row,) = run_report(2)
    for name in ("found-1", "found-2", "flight-1", "flight-2", "report-1"):
        shutil.rmtree(name)
    for flag, status, priority in (
        ("--reject", "rejected", ""),
        ("--reopen", "unchecked", "1"),
        ("--repaired", "repaired", ""),
    ):
        run_cli("defects", "report-2", row["defect_id"], flag, "--reviewer=a")
        actual = select_columns(read_findings("report-2"), "status", "priority", "crop")
        assert actual == [(status, priority, row["crop"])]
    write_survey(3, boxes=(), scene=3)
    assert run_report(3) == []
    write_survey(4)
    assert select_columns(run_report(4), "defect_id", "change") == [(row["defect_id"], "reopened")]


def test_image_from_before_repair_does_not_reopen():
    (defect_id,) = write_views([1])
    sa_yolo.update_defects("report-1", defect_id, "repaired", reviewer="a")
    write_results("found-2", {f"{index}.jpg": (draw_scene(index + 1, index), [("oil", BOX)]) for index in (0, 1)})
    assert select_columns(run_report(2), "source", "status") == [("1.jpg", "unchecked"), ("0.jpg", "repaired")]


def test_results_added_to_survey_after_repair_reopen():
    Path("all").mkdir()
    write_survey(1)
    shutil.move("found-1", "all/february")
    _, worklist = sa_yolo.report("all", "work")
    sa_yolo.update_defects("work", worklist.findings[0].defect_id, "repaired", reviewer="a")
    write_survey(2)
    shutil.move("found-2", "all/march")
    sa_yolo.report("all", "work")
    assert select_columns(read_findings("work"), "status", "change") == [("unchecked", "reopened")]


def test_merge_is_permanent_and_former_id_resolves():
    first_id, second_id = write_views([1, 2])
    run_cli("defects", "report-1", first_id, second_id, "--merge", "--reviewer=a")
    assert select_columns(run_report(1), "defect_id", "merged_ids", "sightings") == [(first_id, second_id, "2")]


def test_split_survives_new_association():
    (defect_id,) = write_views([1, 1])
    run_cli("defects", "report-1", defect_id, "--split=1.jpg", "--reviewer=a")
    add_decision("found-1", "0.jpg", "accepted", xyxy=(141.0, 80.0, 180.0, 120.0))
    first, second = select_columns(run_report(1), "defect_id", "source", "status")
    assert (first, second[1:]) == ((defect_id, "0.jpg", "accepted"), ("1.jpg", "unchecked"))


@pytest.mark.parametrize("uses_former_id", [True, False])
def test_split_undoes_merge_and_restores_id(uses_former_id):
    first_id, second_id = write_views([1, 2])
    expected = read_findings("report-1")
    sa_yolo.update_defects("report-1", [first_id, second_id], merge=True, reviewer="a")
    sa_yolo.update_defects("report-1", first_id, split=[second_id if uses_former_id else "1.jpg"], reviewer="a")
    assert run_report(1) == expected


def test_distant_defects_are_not_merged(capsys):
    defect_ids = write_views([1, 2])
    geotag_image("0.jpg", 46.5)
    geotag_image("1.jpg", 46.51)
    run_report(1)
    assert "1,112 m apart" in run_failing_cli(capsys, "defects", "report-1", *defect_ids, "--merge", "--reviewer=a")


@pytest.mark.parametrize(("repair_day", "expected_status"), [(4, "unchecked"), (5, "repaired")])
def test_image_captured_before_repair_date_does_not_reopen(repair_day, expected_status):
    (defect_id,) = write_views([1])
    sa_yolo.update_defects("report-1", defect_id, "repaired", repair_date=date(2026, 5, repair_day), reviewer="a")
    write_survey(2)
    geotag_image("flight-2/a.jpg", capture_time="2026:05:04 10:00:00")
    assert select_columns(run_report(2), "status") == [(expected_status,)]


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["found-1"], "has no register.sqlite"),
        (["report-1", "--repaired"], "Give the ids"),
        (["report-1", "ID", "7", "--repaired"], "There is no defect '7'"),
        (["report-1", "ID", "ID", "--merge"], "two different defects"),
        (["report-1", "ID", "--split=0.jpg"], "every image"),
        (["report-1", "ID", "--split=other.jpg"], "Its images: 0.jpg"),
    ],
)
def test_defects_rejects_invalid_arguments_and_changes_nothing(capsys, arguments, expected_message):
    (defect_id,) = write_views([1])
    before = read_files("report-1")
    arguments = [defect_id if argument == "ID" else argument for argument in arguments]
    assert expected_message in run_failing_cli(capsys, "defects", *arguments, "--reviewer=a")
    assert read_files("report-1") == before
