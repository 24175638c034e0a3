"""Reports with findings.json version 1. reports_version_1.json has the text files that its release wrote."""

import json
import shutil
from pathlib import Path

import pytest

import sa_yolo
from sa_yolo.reports.builder import refresh_report
from tests.inspection.register.support import (
    BOX,
    add_decision,
    draw_scene,
    read_files,
    read_findings,
    run_report,
    save_jpeg,
    select_columns,
    write_results,
)
from tests.support import run_cli, run_failing_cli

# The detections of each survey, by scene. That release omits the broken insulator from the third report.
SURVEYS = {
    1: {1: [("oil", BOX)], 2: [("broken", BOX)], 3: [("oil", BOX)]},
    2: {1: [("oil", BOX)], 3: [("oil", BOX)]},
    3: {1: []},
}
STATE_COLUMNS = ("class", "status", "severity", "note", "change")


def write_scenes(index, detections):
    images = {f"flight-{index}/{scene}.jpg": (draw_scene(scene, index), boxes) for scene, boxes in detections.items()}
    write_results(f"found-{index}", images, has_content_ids=False)


@pytest.fixture(autouse=True)
def stored_reports(scratch_directory):
    for index, detections in SURVEYS.items():
        write_scenes(index, detections)
    add_decision("found-1", "flight-1/1.jpg", "accepted", severity="low", note="drips")
    add_decision("found-1", "flight-1/2.jpg", "accepted", ("broken", BOX), severity="high")
    add_decision("found-1", "flight-1/3.jpg", "rejected")
    for name, files in json.loads(Path(__file__).with_name("reports_version_1.json").read_text()).items():
        Path(name, "views").mkdir(parents=True)
        page = files.pop("report.html")
        Path(name, "report.html").write_text(f'<script id="data" type="application/json">{json.dumps(page)}</script>')
        for image in page["images"].values():
            shutil.copyfile(image["source"], Path(name, image["picture"]))
        for file_name, content in files.items():
            Path(name, file_name).write_text(json.dumps(content))


def remove_directories(*patterns):
    for pattern in patterns:
        for path in Path().glob(pattern):
            shutil.rmtree(path)


@pytest.mark.parametrize("removed", [(), ("flight-*", "found-*")])
def test_since_recovers_defect_that_stored_report_had_dropped(removed):
    remove_directories(*removed)
    before = read_files("report-3")
    write_scenes(4, SURVEYS[1])
    assert select_columns(run_report(4), *STATE_COLUMNS) == [
        ("broken", "accepted", "high", "", "still there"),
        ("oil", "accepted", "low", "drips", "still there"),
        ("oil", "rejected", "", "", "still there"),
    ]
    assert read_files("report-3") == before


def test_since_needs_only_earlier_report_directory():
    shutil.move("report-2", "archive")
    remove_directories("flight-*", "found-*", "report-*")
    write_scenes(4, SURVEYS[2])
    sa_yolo.report("found-4", "report-4", since="archive")
    assert select_columns(read_findings("report-4"), *STATE_COLUMNS, "earlier_id") == [
        ("broken", "accepted", "high", "", "not photographed", "3"),
        ("oil", "accepted", "low", "drips", "still there", "1"),
        ("oil", "rejected", "", "", "still there", "2"),
    ]


@pytest.mark.parametrize("removed", [(), ("report-1", "found-1"), ("flight-*", "found-*", "report-1")])
def test_refresh_keeps_every_row_of_stored_report(removed):
    remove_directories(*removed)
    columns = (*STATE_COLUMNS, "id", "earlier_id", "source", "x1")
    features = json.loads(Path("report-2/findings.geojson").read_text())["features"]
    expected = [tuple(str(feature["properties"][name] or "") for name in columns) for feature in features]
    refresh_report(Path("report-2"))
    actual = select_columns(read_findings("report-2"), *columns)
    assert sorted(actual) == sorted(expected)
    assert not Path("report-2/findings.json").exists()


def test_ids_are_equal_before_and_after_migration_in_place():
    write_scenes(4, {1: []})
    sa_yolo.report("found-4", "report-4", since="report-1")
    expected = read_findings("report-4")
    assert select_columns(run_report(1), "defect_id")[:2] == select_columns(expected, "defect_id")
    sa_yolo.report("found-4", "report-4", since="report-1")
    assert read_findings("report-4") == expected


def test_overwritten_original_does_not_replace_stored_view():
    view = Path("report-1/views/000001.jpg").read_bytes()
    save_jpeg("flight-1/1.jpg", draw_scene(9, 0))
    _, worklist = sa_yolo.report("found-1", "report-1")
    assert (worklist.survey.images[0].file, worklist.survey.images[0].stored_view is not None) == (None, True)
    assert view in read_files("report-1/views").values()


def test_defects_shows_decisions_of_earlier_review_stores(capsys):
    run_cli("defects", "report-3")
    assert "accepted, not photographed (high severity" in capsys.readouterr().out


def test_review_of_stored_results_never_exports_image_at_reused_path(capsys):
    shutil.move("flight-1", "archive")
    for scene in SURVEYS[1]:
        save_jpeg(f"flight-1/{scene}.jpg", draw_scene(scene + 10, 0))
    shutil.copytree("report-1", "found-1", dirs_exist_ok=True)
    command = ["review", "found-1", "--export=cvat", "--reviewer=a"]
    assert "--images" in run_failing_cli(capsys, *command)
    run_cli(*command, "--images=archive", "--out=tasks")
    assert read_files("tasks/images") == read_files("archive")


def test_incomplete_stored_report_is_refused(capsys):
    Path("report-1/findings.geojson").unlink()
    assert "Restore its report.html" in run_failing_cli(capsys, "report", "found-2", "--since=report-1")
