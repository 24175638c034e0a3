"""Camera positions from drone subtitle files."""

from pathlib import Path

import pytest

from sa_yolo.io.flight_log import FlightLog


@pytest.mark.parametrize(
    "line",
    [
        '<font size="28">FrameCnt: 1\n[latitude: 46.5] [longitude: -70.25] [rel_alt: 39.8 abs_alt: 198.3]</font>',
        "[latitude : 46.5] [longtitude : -70.25] [rel_alt : 39.8]",
        "F/2.8, SS 320, ISO 100, EV 0, GPS (-70.25, 46.5, 19), D 24.2m, H 39.8m, H.S 2.1m/s",
        "HOME(-70.1,46.1) 2017.08.05 14:11:51\nGPS(-70.25,46.5,16) BAROMETER:39.8",
        "GPS(46.5,-70.25,0.0M) BAROMETER:39.8M",
    ],
)
def test_flight_log_returns_position_by_timestamp(line):
    first = "1\n00:00:00,000 --> 00:00:01,000\n[latitude: 0.0] [longitude: 0.0]\n\n"
    Path("a.SRT").write_text(f"{first}2\n00:00:01,000 --> 00:00:02,000\n{line}\n", newline="\r\n")
    flight_log = FlightLog(Path("a.MP4"))
    capture, _ = flight_log.get_camera_metadata(1.5, 16, 9)
    assert (capture.latitude, capture.longitude, capture.height_above_takeoff) == (46.5, -70.25, 39.8)
    assert [flight_log.get_camera_metadata(seconds, 16, 9)[0].latitude for seconds in (0.5, 60)] == [None, None]
