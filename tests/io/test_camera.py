import struct
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from PIL.ExifTags import GPS, IFD, Base
from PIL.TiffImagePlugin import IFDRational
from PIL.TiffTags import RATIONAL, SIGNED_RATIONAL

from sa_yolo.io.camera import CaptureMetadata, read_capture_metadata

SOUTH_WEST = {
    GPS.GPSLatitudeRef: "S",
    GPS.GPSLatitude: (33.0, 27.0, 36.0),
    GPS.GPSLongitudeRef: "W",
    GPS.GPSLongitude: (70.0, 39.0, 0.0),
}
POSITION = (-33.46, -70.65)
UNDEFINED = IFDRational(0, 0)


def build_xmp_packet(properties):
    return f"<x:xmpmeta><rdf:RDF><rdf:Description {properties}</rdf:Description></rdf:RDF></x:xmpmeta>".encode()


def round_trip_metadata(gps=None, xmp="", make="Any", exif_tags=None, name="a.jpg"):
    exif = Image.Exif()
    exif[Base.Make] = make
    exif[IFD.GPSInfo] = gps or {GPS.GPSVersionID: bytes(4)}
    exif[IFD.Exif] = exif_tags or {Base.DateTimeOriginal: "0000:00:00 00:00:00"}
    if name.endswith(".tif"):
        exif[Base.XMLPacket] = build_xmp_packet(xmp)
    Image.new("RGB", (8, 8)).save(name, exif=exif.tobytes(), xmp=build_xmp_packet(xmp))
    return read_capture_metadata(name)


@pytest.mark.parametrize(
    "change",
    [
        {GPS.GPSStatus: "V"},
        {GPS.GPSLatitude: (0.0, 0.0, 0.0), GPS.GPSLongitude: (0.0, 0.0, 0.0)},
        {GPS.GPSLatitude: (UNDEFINED,) * 3},
        {GPS.GPSLatitude: (133.0, 0.0, 0.0)},
        {GPS.GPSLongitudeRef: ""},
    ],
)
def test_capture_metadata_is_empty_without_fix_or_clock(change):
    assert round_trip_metadata(SOUTH_WEST | change) == CaptureMetadata()


@pytest.mark.parametrize(
    "change",
    [
        {GPS.GPSStatus: "V"},
        {GPS.GPSLatitude: (33.0, 27.6, UNDEFINED)},
        {GPS.GPSLatitude: (33.46, UNDEFINED, UNDEFINED)},
        {GPS.GPSLatitude: 33.46},
        {GPS.GPSLatitudeRef: "south", GPS.GPSLongitudeRef: "W\0 "},
    ],
)
def test_capture_metadata_parses_exif_position_variants(change):
    assert round_trip_metadata(SOUTH_WEST | change, make="DJI")[1:3] == POSITION


def test_capture_metadata_accepts_signed_degrees_without_hemisphere():
    """Pillow writes only unsigned rationals, so the file is patched afterwards."""
    round_trip_metadata({GPS.GPSLatitude: (33.0, 27.0, 36.0), GPS.GPSLongitude: (70.0, 39.0, 0.0)})
    content = Path("a.jpg").read_bytes()
    for tag, degrees in ((GPS.GPSLatitude, 33), (GPS.GPSLongitude, 70)):
        content = content.replace(struct.pack(">HHI", tag, RATIONAL, 3), struct.pack(">HHI", tag, SIGNED_RATIONAL, 3))
        content = content.replace(struct.pack(">ii", degrees, 1), struct.pack(">ii", -degrees, 1))
    Path("a.jpg").write_bytes(content)
    assert read_capture_metadata("a.jpg")[1:3] == POSITION


@pytest.mark.parametrize("name", ["a.jpg", "a.tif", "a.webp"])
@pytest.mark.parametrize(
    "xmp",
    [
        'drone-dji:GpsLatitude="-33.46" drone-dji:GpsLongtitude="-70.65">',
        "drone-skydio:Latitude='-33.46' drone-skydio:Longitude='-70.65'>",
        'exif:GPSLatitude="33,27.6S" exif:GPSLongitude="70,39,0W">',
        "><exif:GPSLatitude>33,27.6S</exif:GPSLatitude><exif:GPSLongitude>\n 70,39W</exif:GPSLongitude>",
    ],
)
def test_capture_metadata_parses_xmp_position_variants(xmp, name):
    assert round_trip_metadata(xmp=xmp, name=name)[1:3] == POSITION


@pytest.mark.parametrize("sidecar", ["a.xmp", "a.jpg.xmp"])
def test_capture_metadata_reads_xmp_sidecar(sidecar):
    properties = 'exif:GPSLatitude="33,27.6S" exif:GPSLongitude="70,39W" exif:GPSAltitude="1205/10"'
    Path(sidecar).write_bytes(build_xmp_packet(properties + ' exif:DateTimeOriginal="2026-05-04T10:20:30.25Z">'))
    assert round_trip_metadata() == CaptureMetadata("2026-05-04T10:20:30+00:00", *POSITION, 120.5, "sea level")


@pytest.mark.parametrize(
    ("gps", "xmp", "version", "expected"),
    [
        ({GPS.GPSAltitude: 12.5, GPS.GPSAltitudeRef: b"\1"}, "", b"0232", (-12.5, "sea level", None)),
        ({GPS.GPSAltitude: 12.5, GPS.GPSAltitudeRef: b"\0"}, "", b"0300", (12.5, "ellipsoid", None)),
        ({GPS.GPSAltitude: 12.5, GPS.GPSAltitudeRef: b"\3"}, "", b"0300", (-12.5, "sea level", None)),
        ({GPS.GPSAltitude: 198.3}, 'drone-dji:RelativeAltitude="+39.80">', b"0230", (198.3, "barometric", 39.8)),
        ({GPS.GPSAltitude: 198.3}, 'drone-dji:RtkFlag="50">', b"0230", (198.3, "ellipsoid", None)),
        ({}, 'drone-dji:AbsoluteAltitude="-7.5" drone-dji:RtkFlag="0">', b"0230", (-7.5, "barometric", None)),
        ({}, 'drone-dji:RelativeAltitude="+39.80">', b"0230", (39.8, "take-off", 39.8)),
        ({GPS.GPSAltitude: UNDEFINED}, "", b"0230", (None, None, None)),
    ],
)
def test_capture_metadata_reports_altitude_datum(gps, xmp, version, expected):
    assert round_trip_metadata(SOUTH_WEST | gps, xmp, exif_tags={Base.ExifVersion: version})[3:6] == expected


@given(st.floats(-90, 90), st.floats(0.001, 180), st.booleans())
def test_capture_metadata_round_trips_xmp_position(latitude, longitude, is_west):
    longitude = -longitude if is_west else longitude
    metadata = round_trip_metadata(
        xmp=f'drone-dji:GpsLatitude="{latitude:+.8f}" drone-dji:GpsLongitude="{longitude:+.8f}">'
    )
    assert metadata[1:3] == pytest.approx((latitude, longitude), abs=2e-7)
