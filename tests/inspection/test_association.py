"""Association of observations, on synthetic flights and scenes."""

from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

import sa_yolo
from benchmarks.findings import __main__ as benchmark
from benchmarks.findings import overhead, stress
from benchmarks.findings.scoring import compute_pair_metrics, read_object_ids
from benchmarks.findings.synthetic_flight import (
    ORIGIN,
    STAIN_SIDE,
    write_detections,
)
from sa_yolo.core.geodesy import apply_offset, compute_distance
from sa_yolo.inference.records import read_detections
from tests.inspection.support import FIRST_SPOT, SECOND_SPOT, add_decision, draw_insulator, read_rows, save_image_entry


def test_report_merges_and_geolocates_stains_despite_wrong_yaw(flight):
    directory, ground_truth, _ = flight
    _, worklist = sa_yolo.report(directory, "out")
    object_ids = read_object_ids(worklist)
    scores = compute_pair_metrics(worklist, object_ids)
    assert (scores["precision"], scores["recall"] > 0.9) == (1, True)
    assert [image.heading_error for image in worklist.survey.images] == [0] * 5 + [180] * 3
    for finding in worklist.findings:
        position = finding.position
        assert compute_distance(position.location, ground_truth[object_ids[finding.best]]) < min(
            position.uncertainty, 3
        )
        assert position.width == pytest.approx(STAIN_SIDE, rel=0.25)
        assert finding.best.score == max(observation.score for observation in finding.observations)

    findings, observations = read_rows("out/findings.csv"), read_rows("out/sightings.csv")
    assert list(observations[0])[:6] == ["finding", "source", "x1", "y1", "x2", "y2"]
    assert Counter(row["finding"] for row in observations) == {row["id"]: int(row["sightings"]) for row in findings}
    assert len(observations) == len(object_ids)
    placemarks = ElementTree.parse("out/findings.kml").findall(".//{*}coordinates")
    assert [placemark.text for placemark in placemarks] == [f"{row['longitude']},{row['latitude']}" for row in findings]


@pytest.mark.parametrize(
    ("background", "spot", "metres_apart", "findings"),
    [
        (1, FIRST_SPOT, None, 1),
        (1, SECOND_SPOT, None, 2),
        (2, FIRST_SPOT, None, 2),
        (1, FIRST_SPOT, 9, 1),
        (1, FIRST_SPOT, 300, 2),
    ],
    ids=["same spot", "next disc", "identical hardware elsewhere", "same tower", "next tower"],
)
def test_observations_merge_only_for_same_object_and_scene(background, spot, metres_apart, findings):
    locations = (ORIGIN, apply_offset(ORIGIN, np.array([metres_apart, 0]))) if metres_apart else (None, None)
    name, x1, y1, x2, y2 = spot
    rotated = np.ascontiguousarray(np.rot90(draw_insulator(background)))
    entries = [
        save_image_entry("in/a.jpg", draw_insulator(1), [FIRST_SPOT], locations[0]),
        save_image_entry("in/b.jpg", rotated, [(name, y1, 400 - x2, y2, 400 - x1)], locations[1]),
    ]
    write_detections(Path("found"), entries)
    assert len(sa_yolo.report("found", "out")[1].findings) == findings


def test_findings_benchmark_runs():
    benchmark.main(["--tiny", "--out=out"])
    (row,) = read_rows("out/findings.csv")
    assert float(row["precision"]) == 1
    assert float(row["median_m"]) < float(row["camera_median_m"])


@pytest.mark.parametrize(
    ("version", "status", "expected_indices"),
    [(1, None, [0, 2, 3]), (1, "accepted", [1, 2, 3]), (1, "rejected", [0, 1, 2, 3]), (2, None, [0, 1, 2, 3])],
)
def test_first_release_results_lose_undecided_duplicate_boxes(version, status, expected_indices):
    boxes = [("chip", 10, 10, 50, 50), ("chip", 15, 15, 55, 55), ("rust", 10, 10, 50, 50), ("chip", 45, 10, 85, 50)]
    entry = save_image_entry("a.jpg", draw_insulator(1), boxes)
    write_detections(Path("found"), [entry], format_version=version)
    if status:
        add_decision("found", entry, entry["boxes"][1], status)
    (image,) = read_detections(Path("found/detections.json"))["images"]
    assert image["boxes"] == [entry["boxes"][index] for index in expected_indices]


def test_stress_benchmark_runs(scenes):
    stress.main([str(scenes), "--split=val", "--tiny", "--out=out"])
    rows = {row["case"]: row for row in read_rows("out/association_stress.csv")}
    assert (rows["fixed camera"]["findings"], rows["pairs, cameras 70 m apart"]["merged"]) == ("1", "0")


def test_overhead_benchmark_runs(scenes, exports):
    overhead.main([str(exports["onnx"]), str(scenes / "images/val"), "--tiny", "--cameras=fixed", "--out=out"])
    (row,) = read_rows("out/association.csv")
    assert 0 < float(row["association_cpu_s"]) < float(row["cpu_s"])
