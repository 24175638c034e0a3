"""Assignment of images and findings to assets."""

from pathlib import Path

import numpy as np
import pytest

from benchmarks.findings.synthetic_flight import (
    ORIGIN,
    write_detections,
)
from sa_yolo.core.geodesy import apply_offset
from sa_yolo.inspection.asset_files import Asset
from sa_yolo.inspection.assets import NO_ASSET, AssetIndex
from sa_yolo.inspection.survey import Finding, Observation, Position, SurveyImage
from sa_yolo.io.camera import CameraPose, CaptureMetadata
from tests.inspection.support import FIRST_SPOT, draw_insulator, read_rows, save_image_entry
from tests.support import run_cli


def locate(east, north=0):
    return apply_offset(ORIGIN, np.array([east, north]))


def create_image(source="a.jpg", location=ORIGIN, pose=None):
    return SurveyImage(source, 640, 480, capture=CaptureMetadata(None, *location or ()), pose=pose)


def create_finding(image, position, asset=""):
    return Finding(1, [Observation(image, "oil", (0, 0, 9, 9), 0.9)], position=position, asset=asset)


def create_square(name, east, radius):
    corners = [locate(east + x * radius, y * radius) for x, y in ((-1, -1), (1, -1), (1, 1), (-1, 1))]
    return Asset(name, locate(east), [corners])


TOWERS = [Asset("T1", locate(0), criticality=1), Asset("T2", locate(30), criticality=3)]


def test_defects_are_assigned_to_equipment_and_assets_by_directory_name():
    boxes = [FIRST_SPOT, ("insulator", 70, 90, 330, 150)]
    entries = [save_image_entry(f"in/tower_017/{name}.jpg", draw_insulator(1), boxes) for name in "ab"]
    write_detections(
        Path("found"),
        [*entries, save_image_entry("in/tower 170/a.jpg", draw_insulator(2), [])],
        equipment=["insulator"],
    )
    Path("towers.csv").write_text("name,lat,lon\nTower 1,1,1\nTower 170,2,2\nTower 17,3,3\n")
    run_cli("report", "found", "--out=out", "--assets=towers.csv")
    (row,) = read_rows("out/findings.csv")
    assert [row[key] for key in ("asset", "piece", "sightings", "position_kind")] == [
        "Tower 17",
        "insulator 1",
        "2",
        "none",
    ]
    assert [list(row.values())[:6] for row in read_rows("out/assets.csv")] == [
        ["Tower 17", "defects", "1", "2", "0", "1"],
        ["Tower 1", "not photographed", "0", "0", "0", "0"],
        ["Tower 170", "nothing found", "0", "1", "0", "0"],
    ]
    run_cli("report", "found", "--out=out")
    assert [row["asset"] for row in read_rows("out/assets.csv")] == ["tower_017", "tower 170"]


def test_asset_outside_nadir_footprint_is_not_photographed(flight):
    write_detections(Path("found"), [flight[2][0] | {"boxes": []}])
    locations = {
        "in view": apply_offset(ORIGIN, np.array([25, 0])),
        "outside": apply_offset(ORIGIN, np.array([0, -25])),
    }
    Path("a.csv").write_text(
        "name,lat,lon\n"
        + "".join(f"{name},{latitude},{longitude}\n" for name, (latitude, longitude) in locations.items())
    )
    run_cli("report", "found", "--out=out", "--assets=a.csv")
    assert {row["asset"]: row["state"] for row in read_rows("out/assets.csv")} == {
        "in view": "nothing found",
        "outside": "not photographed",
    }


@pytest.mark.parametrize(
    ("east", "uncertainty", "source", "expected"),
    [
        (5, 20, "a.jpg", "T1"),
        (5, 26, "a.jpg", "T1 or T2"),
        (14, 3, "a.jpg", "T1 or T2"),
        (5, 26, "t_02/a.jpg", "T2"),
        (100, 3, "a.jpg", NO_ASSET),
        (100, 80, "a.jpg", NO_ASSET),
        (100, 120, "a.jpg", "T1 or T2"),
    ],
)
def test_find_asset_name_respects_uncertainty(east, uncertainty, source, expected):
    index = AssetIndex(TOWERS, [])
    name = index.find_asset_name(
        create_finding(create_image(source), Position("on the ground", *locate(east), uncertainty))
    )
    assert name == expected
    assert sorted(index.get_candidate_names(name)) == (["T1", "T2"] if " or " in expected else [])
    assert index.get_criticality(name) == {"T1": 1, NO_ASSET: None}.get(expected, 3)


@pytest.mark.parametrize(("yaw", "expected"), [(270, "T1"), (90, "T1 or T2")])
def test_asset_behind_camera_is_not_certain(yaw, expected):
    image = create_image(location=locate(8), pose=CameraPose(yaw, 0, 0, 0.7))
    finding = create_finding(image, Position("camera", *image.location))
    assert AssetIndex(TOWERS, [image]).find_asset_name(finding) == expected


@pytest.mark.parametrize(("east", "expected"), [(0, "Bay"), (40, "Substation")])
def test_innermost_polygon_is_selected(east, expected):
    index = AssetIndex([create_square("Substation", 0, 100), create_square("Bay", 0, 10)], [])
    assert index.find_asset_name(create_finding(create_image(), Position("rangefinder", *locate(east), 3))) == expected


def test_candidates_of_ambiguous_finding_have_possible_defects():
    entry = save_image_entry("in/a.jpg", draw_insulator(1), [FIRST_SPOT], ORIGIN)
    write_detections(Path("found"), [entry])
    rows = [f"T{east},{','.join(map(str, locate(east, north)))}" for east, north in ((1, 1), (2, 0), (500, 0))]
    Path("a.csv").write_text("\n".join(["Kennung,Foo,Bar", *rows]))
    run_cli("report", "found", "--out=out", "--assets=a.csv", "--asset-columns=latitude=Foo,longitude=Bar")
    assert {row["asset"]: row["state"] for row in read_rows("out/assets.csv")} == {
        "T1 or T2": "defects",
        "T1": "possible defects",
        "T2": "possible defects",
        "T500": "not photographed",
    }


@pytest.mark.parametrize(
    ("asset_location", "expected_message"),
    [
        ((-5.4, 42.5), "fit with latitude and longitude swapped. "),
        ((42.5, 5.4), "fit with the sign of the longitude changed"),
        ((-42.5, -5.4), "fit with the sign of the latitude changed"),
        ((5.4, 42.5), "swapped, and the sign of the longitude"),
        ((42.501, -5.4), "The nearest, T1, is 111 m away. Check"),
        (None, "no asset has a position"),
    ],
)
def test_unmatched_list_names_correction(asset_location, expected_message):
    images = [create_image(location=(42.5, -5.4))]
    (warning,) = AssetIndex([Asset("T1", asset_location)], images).warnings
    assert expected_message in warning
    assert AssetIndex([Asset("T1", asset_location), Asset("T2", (42.5, -5.4))], images).warnings == []


@pytest.mark.parametrize("assets", [[], TOWERS])
def test_each_oblique_image_counts_once(assets):
    images = [create_image(location=locate(east)) for east in (0, 100, 300)]
    index = AssetIndex(assets, images)
    finding = create_finding(images[0], Position("triangulated", *locate(30), 3))
    finding.observations.append(Observation(images[1], "oil", (0, 0, 9, 9), 0.5))
    index.assign_finding(finding)
    assert sum(map(len, index.images.values())) == len(images)
    assert images[0] in index.images[finding.asset]


def test_stop_is_named_after_its_directories():
    locations = {"in/a/1.jpg": 0, "in/b/1.jpg": 5, "in/b/2.jpg": 9, "in/a/2.jpg": 300}
    index = AssetIndex([], [create_image(source, locate(east)) for source, east in locations.items()])
    assert list(index.assets) == ["Stop 1 (b, a)", "Stop 2 (a)"]
    assert list(index.directories.values()) == ["a", "b", "b", "a"]


@pytest.mark.parametrize(
    ("assets", "earlier_name", "expected"),
    [
        (TOWERS, "T2", "T2"),
        (TOWERS, "T9", NO_ASSET),
        ([], "north", "north"),
        ([], "south", "south, in the earlier survey"),
        ([], "south, in the earlier survey", "south, in the earlier survey"),
    ],
)
def test_earlier_defect_without_position_keeps_its_asset(assets, earlier_name, expected):
    index = AssetIndex(assets, [create_image("north/a.jpg", None)])
    assert index.find_asset_name(create_finding(create_image("b.jpg", None), Position(), earlier_name)) == expected


def test_earlier_name_yields_to_corrected_list():
    finding = create_finding(create_image(), Position("triangulated", *locate(500), 3), "T1")
    assert AssetIndex(TOWERS, []).find_asset_name(finding) == NO_ASSET
