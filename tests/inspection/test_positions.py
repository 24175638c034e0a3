"""Positions from a rangefinder, a georeference and a calibrated focal length, on synthetic images."""

import json
from pathlib import Path

import numpy as np
import pyproj
import pytest
import tifffile
from PIL import Image
from PIL.ExifTags import GPS, IFD, Base

from sa_yolo.core.geodesy import apply_offset, compute_distance, compute_offset
from sa_yolo.inspection.asset_files import Asset
from sa_yolo.inspection.assets import AssetIndex
from sa_yolo.inspection.positions import estimate_position
from sa_yolo.inspection.survey import Observation, SurveyImage
from sa_yolo.io.camera import CaptureMetadata, read_camera_metadata

CAMERA = (46.5, 7.25)
TARGET = apply_offset(CAMERA, np.array([15 * np.cos(np.radians(40)), 0]))
GIMBAL = {"GimbalYawDegree": 90, "GimbalPitchDegree": -40, "RelativeAltitude": 60}
RANGEFINDER = {"LRFStatus": "Normal", "LRFTargetDistance": 15, "LRFTargetLat": TARGET[0], "LRFTargetLon": TARGET[1]}
CENTRE_BOX = (280, 220, 360, 260)
# (45° N, 9° E) in UTM zone 32: its central meridian, and the meridian arc times its scale.
EASTING, NORTHING = 500_000, 4_984_944.378 * 0.9996
UTM_KEYS = {1024: 1, 3072: 32632}
UTM_TAGS = {33550: (0.1, 0.1, 0), 33922: (0, 0, 0, EASTING - 32, NORTHING + 24, 0)}
ESRI_CITATION = "ESRI PE String = " + pyproj.CRS("EPSG:32632").to_wkt("WKT1_ESRI") + "|"


def write_drone_image(properties, size=(640, 480), exif_tags=None, xmp=""):
    exif = Image.Exif()
    exif[IFD.Exif] = {Base.FocalLengthIn35mmFilm: 24} | (exif_tags or {})
    exif[IFD.GPSInfo] = {
        GPS.GPSLatitudeRef: "N",
        GPS.GPSLatitude: (46.0, 30.0, 0.0),
        GPS.GPSLongitudeRef: "E",
        GPS.GPSLongitude: (7.0, 15.0, 0.0),
    }
    attributes = " ".join(f'drone-dji:{name}="{value}"' for name, value in (GIMBAL | properties).items())
    Image.new("L", size).save("a.jpg", exif=exif, xmp=f"<rdf:Description {attributes} {xmp}/>".encode())
    return Path("a.jpg")


def write_geotiff(keys, tags, pixels=None):
    directory = [1, 1, 0, len(keys)]
    extra_tags = [(code, "d", len(values), values) for code, values in tags.items()]
    for key, value in keys.items():
        if isinstance(value, str):
            extra_tags.append((34737, "s", 0, value))
        directory += (key, 34737, len(value), 0) if isinstance(value, str) else (key, 0, 1, value)
    pixels = np.full((480, 640), 90, np.uint8) if pixels is None else pixels
    tifffile.imwrite("a.tif", pixels, extratags=[*extra_tags, (34735, "H", len(directory), directory)])
    return Path("a.tif")


def load_image(path, size=(640, 480)):
    """Return the image with its metadata as a later survey restores it from JSON."""
    capture, pose = read_camera_metadata(path)
    return SurveyImage(str(path), *size, path, capture=CaptureMetadata(*json.loads(json.dumps(capture))), pose=pose)


def locate_box(path, box=CENTRE_BOX, size=(640, 480)):
    return estimate_position([Observation(load_image(path, size), "oil", box, 0.9)])


def test_rangefinder_gives_position_and_size():
    position = locate_box(write_drone_image(RANGEFINDER))
    assert position.kind == "rangefinder"
    assert compute_distance(position.location, TARGET) < 0.02
    assert position.width == pytest.approx(15 * 80 / (640 * 24 / 34.6), abs=0.001)
    assert position.uncertainty < 3


def test_box_beside_beam_is_offset_and_less_certain():
    position = locate_box(write_drone_image(RANGEFINDER), (500, 220, 580, 260))
    expected_south = 15 * 220 / (640 * 24 / 34.6)  # the camera looks east
    assert compute_offset(TARGET, position.location) == pytest.approx((0, -expected_south), abs=0.02)
    assert position.uncertainty > 6


def test_rangefinder_applies_with_digital_zoom():
    position = locate_box(write_drone_image(RANGEFINDER, exif_tags={Base.DigitalZoomRatio: 4}))
    assert (position.kind, position.location, position.width) == ("rangefinder", pytest.approx(TARGET), None)


@pytest.mark.parametrize(
    "change",
    [{"LRFStatus": "TooFar"}, {"LRFTargetDistance": 0}, {"LRFTargetLat": 0, "LRFTargetLon": 0}, {"LRFTargetLat": 46.6}],
)
def test_invalid_rangefinder_reading_is_ignored(change):
    assert locate_box(write_drone_image(RANGEFINDER | change)).kind == "on the ground"


@pytest.mark.parametrize(
    ("size", "xmp"), [((640, 480), 'GPano:ProjectionType="cylindrical"'), ((640, 320), ""), ((200, 640), "")]
)
def test_panorama_has_only_camera_position(size, xmp):
    assert locate_box(write_drone_image(RANGEFINDER, size, xmp=xmp), size=size)[:4] == ("camera", *CAMERA, None)


@pytest.mark.parametrize(
    ("size", "centre", "exif_tags", "expected"),
    [
        pytest.param((608, 456), (2432, 1824), {}, 3666.67 / 4864, id="resized"),
        pytest.param((608, 456), (2736, 1824), {}, 3666.67 / 4864, id="4:3-crop-of-3:2"),
        pytest.param((640, 360), (2736, 1824), {}, 3666.67 / 5472, id="16:9-crop-of-3:2"),
        pytest.param((608, 456), (0, 0), {Base.ExifImageWidth: 4864, Base.ExifImageHeight: 3648}, 3666.67 / 4864),
        pytest.param((608, 456), (0, 0), {}, 24 / 34.6, id="unknown-original-size"),
        pytest.param((608, 456), (2432, 1824), {Base.FocalLengthIn35mmFilm: 162}, 162 / 34.6, id="other-zoom"),
    ],
)
def test_calibrated_focal_length_is_preferred(size, centre, exif_tags, expected):
    properties = {"CalibratedOpticalCenterX": centre[0], "CalibratedOpticalCenterY": centre[1]}
    path = write_drone_image(properties | {"CalibratedFocalLength": 3666.67}, size, exif_tags)
    assert read_camera_metadata(path)[1].focal_length == pytest.approx(expected)


@pytest.mark.parametrize(
    ("keys", "tags"),
    [
        pytest.param(UTM_KEYS, UTM_TAGS, id="utm"),
        pytest.param(
            UTM_KEYS | {1025: 2}, UTM_TAGS | {33922: (10, 20, 0, EASTING - 30.95, NORTHING + 21.95, 0)}, id="point"
        ),
        pytest.param(UTM_KEYS, {34264: (0, 0.1, 0, EASTING - 24, 0.1, 0, 0, NORTHING - 32, *[0] * 7, 1)}, id="rotated"),
        pytest.param(
            UTM_KEYS | {3076: 9002}, {code: np.divide(values, 0.3048) for code, values in UTM_TAGS.items()}, id="feet"
        ),
        pytest.param({1024: 1, 2048: 4326, 3072: 32767, 3074: 16032}, UTM_TAGS, id="user-defined-utm"),
        pytest.param({1024: 32767, 3073: ESRI_CITATION}, UTM_TAGS, id="esri"),
        pytest.param(
            {1024: 2, 2048: 4326}, {33550: (0.1 / 78_847, 0.1 / 111_132, 0), 33922: (320, 240, 0, 9, 45, 0)}, id="wgs84"
        ),
    ],
)
def test_georeference_gives_position_and_size(keys, tags):
    position = locate_box(write_geotiff(keys, tags))
    assert position.kind == "georeferenced"
    assert compute_distance(position.location, (45, 9)) < 0.02
    assert (position.width, position.height) == pytest.approx((8, 4), rel=0.001)


def test_georeference_maps_corner_of_float_raster():
    position = locate_box(write_geotiff(UTM_KEYS, UTM_TAGS, np.ones((480, 640))), (0, 0, 40, 80))
    assert compute_offset((45, 9), position.location) == pytest.approx((-30, 20), abs=0.03)


@pytest.mark.parametrize("keys", [{1024: 1, 3072: 32767}, {1024: 2, 2048: 4326}])
def test_unusable_georeference_logs_warning(keys, caplog):
    assert locate_box(write_geotiff(keys, UTM_TAGS)).kind == "none"
    assert "The georeference of a.tif is not used" in caplog.text


def test_orthomosaic_counts_only_for_assets_outside_its_fill():
    pixels = np.full((480, 640), 90, np.uint8)
    pixels[:200, :200] = 0
    offsets = {"shown": (25, -20), "in fill": (-25, 20), "outside": (40, 0)}
    assets = [Asset(name, apply_offset((45, 9), np.array(offset))) for name, offset in offsets.items()]
    index = AssetIndex(assets, [load_image(write_geotiff(UTM_KEYS, UTM_TAGS, pixels))])
    assert [name for name in offsets if index.images[name]] == ["shown"]
