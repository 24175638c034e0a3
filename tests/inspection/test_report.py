"""`sa-yolo report` on synthetic flights and scenes, with no model."""

import json
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import sa_yolo
from benchmarks.findings.scoring import read_object_ids
from benchmarks.findings.synthetic_flight import (
    write_detections,
)
from sa_yolo.core import progress as progress_module
from sa_yolo.reports.builder import refresh_report
from tests.inspection.support import FIRST_SPOT, add_decision, draw_insulator, read_rows, save_image_entry
from tests.support import run_cli, run_failing_cli, run_python, write_video


def test_since_classifies_changes_and_inherits_decisions(flight):
    earlier, later = flight[2][:3], json.loads(json.dumps(flight[2][3:7]))
    counts = [Counter(box["object"] for entry in subset for box in entry["boxes"]) for subset in (earlier, later)]
    grown, repaired, rejected, *_ = sorted(
        counts[0].keys() & counts[1].keys(), key=lambda object_id: -min(counts[0][object_id], counts[1][object_id])
    )
    for entry in later:
        entry["boxes"] = [box for box in entry["boxes"] if box["object"] != repaired]
        for box in entry["boxes"]:
            box["xyxy"] = (box["xyxy"] + np.array([-7, -7, 7, 7]) * (box["object"] == grown)).tolist()
    write_detections(Path("then"), earlier)
    write_detections(Path("now"), later)
    for entry in earlier:
        for box in entry["boxes"]:
            if box["object"] in (grown, rejected):
                add_decision("then", entry, box, "rejected")
    _, before = sa_yolo.report("then", "then")
    _, after = sa_yolo.report("now", "now", since="then")

    object_ids = read_object_ids(before) | read_object_ids(after)
    current_findings = {object_ids[finding.best]: finding for finding in after.findings}
    assert {object_id: finding.change for object_id, finding in current_findings.items()} == {
        object_id: "still there" if object_id in counts[0] else "new" for object_id in current_findings
    }
    assert (current_findings[grown].size_change, current_findings[grown].review.status) == ("larger", "unchecked")
    assert (current_findings[rejected].size_change, current_findings[rejected].review.status) == (
        "no clear change",
        "rejected",
    )
    earlier_objects = {finding.id: object_ids[finding.best] for finding in before.findings}
    unseen = {earlier_objects[row["earlier_id"]]: row["change"] for row in after.unseen}
    assert unseen.pop(repaired) == "not seen again"
    assert unseen == dict.fromkeys(counts[0].keys() - counts[1].keys(), "not photographed") != {}
    expected_csv = Path("now/findings.csv").read_bytes()
    shutil.rmtree("then")
    refresh_report(Path("now"))
    assert Path("now/findings.csv").read_bytes() == expected_csv


def test_refresh_applies_decisions_after_directory_move(monkeypatch):
    Path("site").mkdir()
    monkeypatch.chdir("site")
    entries = [save_image_entry(f"in/{name}.jpg", draw_insulator(1), [FIRST_SPOT]) for name in "ab"]
    write_detections(Path("found"), entries, paths_from="..")
    run_cli("report", "found", "--out=found")
    add_decision("found", entries[1], entries[1]["boxes"][0], "rejected")
    add_decision("found", entries[0], {"class": "rust", "xyxy": [9, 9, 40, 40]}, "accepted", "drawn")
    monkeypatch.chdir("..")
    Path("site").rename("moved")
    refresh_report(Path("moved/found"))
    actual_rows = [
        [row[key] for key in ("id", "class", "status", "note", "crop")] for row in read_rows("moved/found/findings.csv")
    ]
    assert actual_rows == [
        ["2", "rust", "accepted", "'=note", "crops/000002.jpg"],
        ["1", "chip", "rejected", "'=note", "crops/000001.jpg"],
    ]
    assert read_rows("moved/found/assets.csv")[0]["defects"] == "1"


@pytest.mark.parametrize("has_video", [True, False])
def test_untracked_video_is_tracked_and_geolocated_from_subtitles(has_video):
    write_video("DJI_1.mp4", [draw_insulator(1)] * 6)
    Path("DJI_1.SRT").write_text(
        "1\n00:00:00,000 --> 00:00:01,000\n2026-05-04 10:20:30.120\n[latitude: -33.46] [longitude: -70.65]\n"
    )
    entry = save_image_entry("unused.jpg", draw_insulator(1), [FIRST_SPOT])
    write_detections(
        Path("found"),
        [
            entry | {"path": "DJI_1.mp4", "frame": frame_index, "seconds": frame_index / 10}
            for frame_index in range(1, 6)
        ],
    )
    if not has_video:
        Path("DJI_1.mp4").unlink()
    run_cli("report", "found", "--out=out")
    (row,) = read_rows("out/findings.csv")
    assert (row["first_seconds"], row["last_seconds"], bool(row["crop"])) == ("0.1", "0.5", has_video)
    assert (row["position_kind"], row["latitude"]) == (("camera", "-33.46") if has_video else ("none", ""))


def test_missing_image_warns_and_keeps_boxes_without_importing_torch_or_scipy():
    entries = [save_image_entry(f"in/{name}.jpg", draw_insulator(1), [FIRST_SPOT]) for name in "abc"]
    write_detections(Path("found"), entries)
    Path("in/b.jpg").unlink()
    script = "import sys, sa_yolo.cli; sa_yolo.cli.main(['report', 'found', '--out=out'])"
    script += "; print({'torch', 'scipy'} & {*sys.modules})"
    console = run_python("-c", script)
    assert "1 input(s) are missing" in console
    assert console.endswith("set()\n")
    assert [row["sightings"] for row in read_rows("out/findings.csv")] == ["2", "1"]


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["gone"], "does not exist"),
        (["in"], "contains no detections.json"),
        (["bad"], "malformed"),
        (["found", "--out=in"], "among the files that are read"),
        (["found", "--out=bad"], "other results"),
        (["found", "--assets=gone.csv"], "gone.csv"),
        (["found", "--since=found", "--out=found"], "earlier survey's directory"),
        (["found", "--equipment=tower"], "classes: chip"),
    ],
)
def test_report_rejects_invalid_arguments(capsys, arguments, expected_message):
    entry = save_image_entry("in/a.jpg", draw_insulator(1), [FIRST_SPOT])
    write_detections(Path("found"), [entry])
    write_detections(Path("bad"), [entry | {"boxes": [{"class": "chip", "xyxy": [1, 2]}]}])
    assert expected_message in run_failing_cli(capsys, "report", *arguments)


def test_report_does_not_overwrite_inputs_in_views_directory(capsys):
    write_detections(Path("found"), [save_image_entry("found/views/000001.jpg", draw_insulator(1), [FIRST_SPOT])])
    before = Path("found/views/000001.jpg").read_bytes()
    assert "contains input images" in run_failing_cli(capsys, "report", "found", "--out=found")
    assert Path("found/views/000001.jpg").read_bytes() == before


def test_report_does_not_overwrite_report_of_other_results(capsys):
    for name in ("then", "now"):
        write_detections(Path(name), [])
    run_cli("report", "then", "--out=out")
    assert "report of other results" in run_failing_cli(capsys, "report", "now", "--out=out")


def test_report_since_logs_each_stage_with_remaining_time(flight, capsys, monkeypatch):
    monkeypatch.setattr(progress_module, "_FIRST_RECORD_SECONDS", 0)
    write_detections(Path("then"), flight[2][:4])
    write_detections(Path("now"), flight[2][6:])
    run_cli("report", "now", "--out=out", "--since=then")
    stages = {line.partition(":")[0] for line in capsys.readouterr().err.splitlines() if line.endswith(" remaining")}
    assert stages == {
        "Reading metadata",
        "Extracting features",
        "Selecting image pairs",
        "Comparing images",
        "Writing crops",
    }


def test_progress_callback_completes_each_stage_and_is_scoped_to_its_call(flight):
    calls = []
    sa_yolo.report(flight[0], "first", progress=lambda *arguments: calls.append(arguments))
    is_complete = {stage: count == total for stage, count, total in calls}
    assert is_complete["Comparing images"]
    assert all(is_complete.values())
    calls.clear()
    refresh_report(Path("first"))
    assert calls == []
