"""Read an image's capture time, GPS position and camera pose from EXIF, embedded XMP or an XMP sidecar file."""

import math
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any, Literal, NamedTuple

from PIL import Image
from PIL.ExifTags import GPS, IFD, Base

from sa_yolo.core.errors import UserError
from sa_yolo.core.geodesy import compute_distance
from sa_yolo.io.georeference import read_georeference
from sa_yolo.io.image_loading import DECODING_ERRORS, open_image

AltitudeKind = Literal["sea level", "ellipsoid", "barometric", "take-off"]

_ExifTags = dict[int, Any]
_XmpProperties = dict[str, str]  # keyed by lower-case name, without the namespace prefix
_Position = tuple[float, float]

# A standard or drone vendor XMP property, written as an attribute or an element. An XML parser cannot be
# used, because cameras write packets that are not well-formed.
_XMP_PROPERTY = re.compile(
    r"""\b(?:exif|xmp|Camera|GPano|drone[\w-]{0,20}):(\w{1,40})(?:\s?=\s?["']|>)([^"'<>]{1,80})"""
)
_XMP_LATITUDES = ("gpslatitude", "latitude")
_XMP_LONGITUDES = ("gpslongitude", "gpslongtitude", "longitude")  # many DJI drones misspell it
_NUMBER_PATTERN = re.compile(r"[+-]?\d+(?:\.\d+)?(?:/\d+)?")
_MAX_SIDECAR_BYTES = 2**20
_MAX_ALTITUDE = 100_000  # metres
_MIN_PANORAMA_ASPECT_RATIO = 1.95  # a full sphere has 2, and the widest video format 1.9
_MAX_CALIBRATION_RATIO = 1.6  # to the nominal focal length; beyond it, the calibration is for another zoom or size
_RANGEFINDER_TOLERANCE = 10.0  # metres by which a target may be farther from the camera than its distance


class CaptureMetadata(NamedTuple):
    """The capture time and position. Unrecorded fields are None. Field names and order are stored in files.

    The position is the camera's, or the centre of an image that has a `georeference`.
    """

    time: str | None = None  # ISO 8601
    latitude: float | None = None
    longitude: float | None = None
    altitude: float | None = None  # metres
    altitude_kind: AltitudeKind | None = None  # the vertical datum
    height_above_takeoff: float | None = None  # metres, from a drone
    rangefinder_target: Sequence[float] | None = None  # latitude, longitude and distance in metres, at the centre
    georeference: Sequence[Any] | None = None  # of an orthomosaic; the fields of `io.georeference.Georeference`


class CameraPose(NamedTuple):
    """The camera's orientation, in degrees, and its focal length. The field order is stored in files."""

    yaw: float  # clockwise from north
    pitch: float  # -90 is nadir
    roll: float
    focal_length: float  # in units of the image's long side


def normalize_focal_length(focal_length_mm: float, width: int, height: int) -> float:
    """Convert a 35 mm equivalent focal length, defined on the sensor diagonal, to `CameraPose.focal_length`."""
    is_three_by_two = abs(max(width, height) / min(width, height) - 1.5) < 0.05
    return focal_length_mm / (36.0 if is_three_by_two else 34.6)  # 16:9 is cropped from a 4:3 sensor


def read_capture_metadata(path: str | os.PathLike[str]) -> CaptureMetadata:
    """Read an image's capture metadata. Every field is None for an unreadable file.

    Example:
        >>> read_capture_metadata("DJI_0018.JPG").altitude_kind  # doctest: +SKIP
        'barometric'
    """
    return read_camera_metadata(path)[0]


def read_camera_metadata(path: str | os.PathLike[str]) -> tuple[CaptureMetadata, CameraPose | None]:
    """Read an image's capture metadata, and its camera pose if a drone recorded the gimbal angles."""
    try:
        with open_image(path) as image:
            size = image.size
            may_be_geotiff = image.format in ("TIFF", None)  # None if tifffile decoded it
            main_tags, exif_tags, gps = _read_exif(image)
            packet = image.info.get("xmp") or main_tags.get(Base.XMLPacket) or b""
    except UserError:
        return CaptureMetadata(), None
    packet = _decode_text(packet)
    xmp = _parse_xmp_properties(packet)
    is_dji = _decode_text(main_tags.get(Base.Make, "")).upper().startswith("DJI") or "drone-dji" in packet

    position = _parse_exif_position(gps, is_dji) or _parse_xmp_position(xmp)
    if position is None:
        xmp |= _parse_xmp_properties(_read_sidecar(os.fspath(path)))
        position = _parse_xmp_position(xmp)
    time = _parse_time(exif_tags, xmp)
    if may_be_geotiff and (georeference := read_georeference(path)):
        (centre,) = georeference.locate_points([(0.5, 0.5)])
        return CaptureMetadata(time, round(centre[0], 7), round(centre[1], 7), georeference=georeference), None
    if position is None:
        return CaptureMetadata(time), None

    above_takeoff = _parse_metres(xmp.get("relativealtitude"))
    altitude, kind = _parse_altitude(gps, exif_tags, xmp, is_dji)
    if altitude is None and above_takeoff is not None:
        altitude = above_takeoff
        kind = "take-off"
    capture = CaptureMetadata(time, *position, altitude, kind, above_takeoff)
    if _is_panorama(xmp, size):  # its gimbal angles and rangefinder target are those of one source image
        return capture, None
    capture = capture._replace(rangefinder_target=_parse_rangefinder_target(xmp, position))
    return capture, _parse_pose(exif_tags, xmp, size)


def _is_panorama(xmp: _XmpProperties, size: tuple[int, int]) -> bool:
    is_projected = xmp.get("projectiontype", "rectilinear").lower() != "rectilinear"
    return is_projected or max(size) >= _MIN_PANORAMA_ASPECT_RATIO * min(size)


def _parse_rangefinder_target(xmp: _XmpProperties, camera: _Position) -> tuple[float, float, float] | None:
    """Return DJI's laser measurement. With a status such as TooFar, the other properties are zero or stale."""
    latitude, longitude, distance = (
        _parse_first_number(xmp.get(f"lrftarget{name}")) for name in ("lat", "lon", "distance")
    )
    target = _normalize_position(latitude, "", longitude, "")
    if xmp.get("lrfstatus", "normal").lower() != "normal" or target is None or not distance > 0:
        return None
    return (*target, distance) if compute_distance(camera, target) <= distance + _RANGEFINDER_TOLERANCE else None


def _parse_pose(exif_tags: _ExifTags, xmp: _XmpProperties, size: tuple[int, int]) -> CameraPose | None:
    yaw, pitch, roll = (_parse_first_number(xmp.get(f"gimbal{angle}degree")) for angle in ("yaw", "pitch", "roll"))
    focal_length = normalize_focal_length(_parse_first_number(exif_tags.get(Base.FocalLengthIn35mmFilm)), *size)
    calibrated = _parse_calibrated_focal_length(exif_tags, xmp, size)
    if not focal_length > 0 or 1 / _MAX_CALIBRATION_RATIO < calibrated / focal_length < _MAX_CALIBRATION_RATIO:
        focal_length = calibrated
    # Only some cameras include digital zoom in the focal length.
    is_zoomed = _parse_first_number(exif_tags.get(Base.DigitalZoomRatio)) > 1.05
    is_unset = yaw == pitch == roll == 0
    if is_zoomed or is_unset or not (math.isfinite(yaw + pitch) and focal_length > 0):
        return None
    return CameraPose(yaw, pitch, roll if math.isfinite(roll) else 0.0, focal_length)


def _parse_calibrated_focal_length(exif_tags: _ExifTags, xmp: _XmpProperties, size: tuple[int, int]) -> float:
    """Return DJI's calibrated focal length in units of the image's long side, or NaN.

    It is recorded in pixels of the calibrated frame, whose size is twice the optical centre. The image may be a
    resized crop of that frame, with the full width or the full height.
    """
    focal_length_px = _parse_first_number(xmp.get("calibratedfocallength"))
    frame_sizes = (
        [2 * _parse_first_number(xmp.get(f"calibratedopticalcenter{axis}")) for axis in "xy"],
        [_parse_first_number(exif_tags.get(tag)) for tag in (Base.ExifImageWidth, Base.ExifImageHeight)],
        size,
    )
    frame_size = next(sides for sides in frame_sizes if all(side > 0 for side in sides))
    scale = max(max(size) / max(frame_size), min(size) / min(frame_size))
    return focal_length_px * scale / max(size)


def _parse_first_number(value: Any) -> float:
    return next(iter(_parse_numbers(value)), math.nan)


def _read_exif(image: Image.Image) -> tuple[_ExifTags, _ExifTags, _ExifTags]:
    """Return the main, Exif and GPS IFDs. A corrupt IFD does not affect the others."""
    main_tags: _ExifTags = {}
    exif_tags: _ExifTags = {}
    gps: _ExifTags = {}
    with suppress(*DECODING_ERRORS):
        main_tags = {tag: image.getexif().get(tag, "") for tag in (Base.Make, Base.XMLPacket)}
    with suppress(*DECODING_ERRORS):
        exif_tags = image.getexif().get_ifd(IFD.Exif)
    with suppress(*DECODING_ERRORS):
        gps = image.getexif().get_ifd(IFD.GPSInfo)
    return main_tags, exif_tags, gps


def _read_sidecar(path: str) -> str:
    """Return the text of the XMP sidecar file in which geotagging software stores a position, or ""."""
    for stem in (path, os.path.splitext(path)[0]):
        for name in (f"{stem}.xmp", f"{stem}.XMP"):
            if os.path.isfile(name):
                with suppress(OSError), open(name, "rb") as file:
                    return _decode_text(file.read(_MAX_SIDECAR_BYTES))
    return ""


def _parse_xmp_properties(packet: str) -> _XmpProperties:
    return {name.lower(): value.strip() for name, value in _XMP_PROPERTY.findall(packet) if value.strip()}


def _decode_text(value: Any) -> str:
    text = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
    return text.strip("\0 ")


def _parse_time(exif_tags: _ExifTags, xmp: _XmpProperties) -> str | None:
    candidates = (
        _decode_text(exif_tags.get(Base.DateTimeOriginal, ""))
        + _decode_text(exif_tags.get(Base.OffsetTimeOriginal, "")),
        _decode_text(exif_tags.get(Base.DateTimeDigitized, ""))
        + _decode_text(exif_tags.get(Base.OffsetTimeDigitized, "")),
        xmp.get("datetimeoriginal", ""),
        xmp.get("createdate", ""),
    )
    for timestamp in candidates:
        zone = re.search(r"([+-]\d\d:\d\d|Z)$", timestamp)
        local_time = timestamp[: zone.start()] if zone else timestamp
        with suppress(ValueError, OverflowError):  # an unset clock, or a date without a time
            year, month, day, hour, minute, second = map(int, re.findall(r"\d+", local_time)[:6])
            offset = zone[0].replace("Z", "+00:00") if zone else ""
            return datetime(year, month, day, hour, minute, second).isoformat() + offset
    return None


def _parse_numbers(value: Any) -> list[float]:
    """Parse an EXIF value, or a string such as `43,30.5N` or `1205/10`. An undefined rational becomes NaN."""
    if isinstance(value, str | bytes):
        fractions = [token.partition("/") for token in _NUMBER_PATTERN.findall(_decode_text(value))]
        return [_divide_or_nan(float(numerator), float(denominator or 1)) for numerator, _, denominator in fractions]
    if value is None:
        return []
    parts: tuple[Any, ...] = value if isinstance(value, tuple) else (value,)
    # Pillow 11 raises on converting 0/0 to float, and cameras write 0/0 for an unknown value.
    return [_divide_or_nan(float(getattr(part, "numerator", part)), getattr(part, "denominator", 1)) for part in parts]


def _divide_or_nan(numerator: float, denominator: float) -> float:
    return numerator / denominator if denominator else math.nan


def _parse_degrees(value: Any) -> float:
    """Parse degrees with optional minutes and seconds. A minus sign on any component negates the result."""
    parts = _parse_numbers(value)[:3]
    if not parts:
        return math.nan
    # Cameras that write decimal degrees or minutes fill the remaining components with 0/0.
    parts[1:] = [0 if math.isnan(part) else part for part in parts[1:]]
    magnitude = sum(abs(part) / 60**index for index, part in enumerate(parts))
    is_negative = any(math.copysign(1, part) < 0 for part in parts)
    return -magnitude if is_negative else magnitude


def _normalize_position(latitude: float, north_south: str, longitude: float, east_west: str) -> _Position | None:
    """Return signed degrees, or None for the zeros and out-of-range values that cameras write without a GPS fix."""
    if north_south == "S":
        latitude = -abs(latitude)
    if east_west == "W":
        longitude = -abs(longitude)
    is_possible = abs(latitude) <= 90 and abs(longitude) <= 180
    if not is_possible or latitude == longitude == 0:
        return None
    return round(latitude, 7), round(longitude, 7)


def _parse_exif_position(gps: _ExifTags, is_dji: bool) -> _Position | None:
    # Status V means no fix, so any position is stale. DJI also writes it with valid fixes.
    if _decode_text(gps.get(GPS.GPSStatus, "")).upper() == "V" and not is_dji:
        return None
    latitude = _parse_degrees(gps.get(GPS.GPSLatitude))
    longitude = _parse_degrees(gps.get(GPS.GPSLongitude))
    north_south = _decode_text(gps.get(GPS.GPSLatitudeRef, "")).upper()[:1]
    east_west = _decode_text(gps.get(GPS.GPSLongitudeRef, "")).upper()[:1]
    has_hemispheres = north_south in ("N", "S") and east_west in ("E", "W")
    has_signs = latitude < 0 or longitude < 0
    if not (has_hemispheres or has_signs):  # the hemispheres are ambiguous
        return None
    return _normalize_position(latitude, north_south, longitude, east_west)


def _parse_xmp_position(xmp: _XmpProperties) -> _Position | None:
    """Parse either the standard's hemisphere suffix or the signed degrees that drones write."""
    latitude = next((xmp[name] for name in _XMP_LATITUDES if name in xmp), "")
    longitude = next((xmp[name] for name in _XMP_LONGITUDES if name in xmp), "")
    north_south = xmp.get("gpslatituderef", latitude[-1:]).upper()[:1]
    east_west = xmp.get("gpslongituderef", longitude[-1:]).upper()[:1]
    return _normalize_position(_parse_degrees(latitude), north_south, _parse_degrees(longitude), east_west)


def _parse_metres(value: Any) -> float | None:
    numbers = _parse_numbers(value)
    if numbers and abs(numbers[0]) < _MAX_ALTITUDE:
        return round(numbers[0], 2)
    return None


def _parse_altitude(
    gps: _ExifTags, exif_tags: _ExifTags, xmp: _XmpProperties, is_dji: bool
) -> tuple[float | None, AltitudeKind | None]:
    altitude = _parse_metres(gps.get(GPS.GPSAltitude))
    reference = gps.get(GPS.GPSAltitudeRef, 0)
    if altitude is None or (altitude == 0 and "absolutealtitude" in xmp):
        altitude = _parse_metres(xmp.get("absolutealtitude", xmp.get("gpsaltitude")))
        reference = xmp.get("gpsaltituderef", 0)
    if altitude is None:
        return None, None

    # 0 and 1 mean above and below. Exif 3.0 refers those to the ellipsoid, and 2 and 3 to sea level.
    code = _parse_altitude_reference(reference)
    if code in (1, 3):
        altitude = -abs(altitude)
    has_rtk = xmp.get("altitudetype", "").lower() == "rtkalt" or xmp.get("rtkflag", "0") != "0"
    if has_rtk or xmp.get("vertcs", "").lower().startswith("ellipsoid"):
        return altitude, "ellipsoid"
    if is_dji:
        return altitude, "barometric"
    if code in (0, 1) and _decode_text(exif_tags.get(Base.ExifVersion, "")).startswith("03"):
        return altitude, "ellipsoid"
    return altitude, "sea level"


def _parse_altitude_reference(reference: Any) -> int:
    """Parse GPSAltitudeRef, which cameras write as a byte, an integer or an ASCII digit."""
    if isinstance(reference, bytes) and reference[:1] < b"0":
        return reference[0] if reference else 0
    digit = _decode_text(reference)[:1]
    return int(digit) if digit.isdecimal() else 0
