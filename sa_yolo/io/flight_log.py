"""Read a drone video's telemetry from the sidecar subtitle file (.SRT) that DJI drones write."""

import re
from bisect import bisect_right
from pathlib import Path
from typing import NamedTuple

from sa_yolo.io.camera import CameraPose, CaptureMetadata, normalize_focal_length
from sa_yolo.io.tables import decode_text_file

_MAX_BYTES = 256 * 2**20  # ten hours at 30 entries a second
_TOLERANCE_SECONDS = 2.0  # how far outside its time range an entry still applies
_NUMBER = r"[+-]?\d{1,9}(?:\.\d{1,20})?"
_TIMESTAMP = r"(\d{1,3}):(\d\d):(\d\d)[,.](\d{1,3})"
_TIME_RANGE = re.compile(rf"{_TIMESTAMP} {{0,3}}--> {{0,3}}{_TIMESTAMP}")
_DATE = re.compile(r"(\d{4})[-.](\d{1,2})[-.](\d{1,2}) (\d\d:\d\d:\d\d)")
_FIELD = re.compile(rf"\b([A-Za-z_]{{1,20}}) ?[: ] ?({_NUMBER})")  # [latitude: 46.84] or H 39.8m
_COORDINATE_PAIR = re.compile(rf"\b(?:GPS|RTK) ?\( ?({_NUMBER}) ?, ?({_NUMBER})(?: ?, ?{_NUMBER}(M))?")


class _SubtitleEntry(NamedTuple):
    start: float
    end: float
    text: str


class FlightLog:
    """The telemetry of one video. It is empty if there is no readable .SRT file with the video's stem.

    Example:
        >>> FlightLog(Path("DJI_0007.MP4")).get_camera_metadata(12.5, 3840, 2160)  # doctest: +SKIP
    """

    def __init__(self, video_path: Path) -> None:
        text = _read_sidecar(video_path)
        spans = list(_TIME_RANGE.finditer(text))
        ends = [span.start() for span in spans[1:]] + [len(text)]
        self._entries = sorted(
            _SubtitleEntry(_parse_seconds(span.groups()[:4]), _parse_seconds(span.groups()[4:]), text[span.end() : end])
            for span, end in zip(spans, ends, strict=False)
        )

    def get_camera_metadata(self, seconds: float, width: int, height: int) -> tuple[CaptureMetadata, CameraPose | None]:
        """Return the capture metadata and the pose at `seconds`, for frames of `width` x `height` pixels."""
        index = bisect_right(self._entries, seconds, key=lambda entry: entry.start)
        entry = self._entries[max(index - 1, 0)] if self._entries else None
        if entry is None or not entry.start - _TOLERANCE_SECONDS <= seconds <= entry.end + _TOLERANCE_SECONDS:
            return CaptureMetadata(), None
        date = _DATE.search(entry.text)
        time = f"{date[1]}-{date[2]:0>2}-{date[3]:0>2}T{date[4]}" if date else None
        fields = {name.lower(): float(value) for name, value in _FIELD.findall(entry.text)}
        position = _parse_position(entry.text, fields)
        if position is None:
            return CaptureMetadata(time), None

        above_takeoff = next((fields[name] for name in ("rel_alt", "h", "barometer") if name in fields), None)
        altitude = fields.get("abs_alt", fields.get("altitude"))
        if altitude is not None:
            capture = CaptureMetadata(time, *position, altitude, "barometric", above_takeoff)
        else:
            capture = CaptureMetadata(
                time, *position, above_takeoff, None if above_takeoff is None else "take-off", above_takeoff
            )
        return capture, _parse_pose(fields, width, height)


def _read_sidecar(video_path: Path) -> str:
    for suffix in (".SRT", ".srt"):
        path = video_path.with_suffix(suffix)
        try:
            with path.open("rb") as file:
                return decode_text_file(file.read(min(path.stat().st_size, _MAX_BYTES)))
        except OSError:
            continue
    return ""


def _parse_seconds(timestamp: tuple[str, ...]) -> float:
    hours, minutes, seconds, milliseconds = map(int, timestamp)
    return hours * 3600 + minutes * 60 + seconds + milliseconds / 1000


def _parse_position(text: str, fields: dict[str, float]) -> tuple[float, float] | None:
    latitude = fields.get("latitude")
    longitude = fields.get("longitude", fields.get("longtitude"))  # some drones misspell it
    pair = _COORDINATE_PAIR.search(text)
    if pair and latitude is None:
        # Most drones write the longitude first. The Matrice 300, which ends the altitude with M, does not.
        longitude, latitude = float(pair[1]), float(pair[2])
        if pair[3] or abs(latitude) > 90:
            longitude, latitude = latitude, longitude
    if latitude is None or longitude is None or latitude == longitude == 0:
        return None
    return (latitude, longitude) if abs(latitude) <= 90 and abs(longitude) <= 180 else None


def _parse_pose(fields: dict[str, float], width: int, height: int) -> CameraPose | None:
    focal_length_mm = fields.get("focal_len", 0)
    # Some drones write 240 for 24 mm, which is indistinguishable from a long lens. Digital zoom is ambiguous too.
    is_known = 0 < focal_length_mm < 200 and fields.get("dzoom_ratio", 1) == 1
    if not (is_known and "gb_yaw" in fields and "gb_pitch" in fields):
        return None
    focal_length = normalize_focal_length(focal_length_mm, width, height)
    return CameraPose(fields["gb_yaw"], fields["gb_pitch"], fields.get("gb_roll", 0.0), focal_length)
