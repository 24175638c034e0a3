"""Upload directories, and snapshot and RTSP servers that the tests start on 127.0.0.1."""

import base64
import hashlib
import os
import shutil
import threading
import time
from contextlib import closing, contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from urllib.request import parse_http_list, parse_keqv_list

import pytest
from PIL import Image
from PIL.ExifTags import IFD, Base

from sa_yolo.io.images import encode_image
from sa_yolo.monitor.config import CameraConfig
from sa_yolo.monitor.database import connect_register, write_transaction
from sa_yolo.monitor.sources import network, scheduler, upload_index
from sa_yolo.monitor.sources.captures import CapturedImage, Unreachable
from sa_yolo.monitor.sources.cursors import save_cursor
from sa_yolo.monitor.sources.scheduler import iterate_captures
from sa_yolo.monitor.sources.upload_history import UploadHistory
from tests.io.test_streams import run_rtsp_camera
from tests.loopback import MockHandler, serve_http
from tests.monitor.edge_support import create_config, find_free_port

CAMERA = CameraConfig("yard", Path("yard"), interval=0.01)
START_TIME = 1_790_000_000
HOUR = 3600


def encode_level(level, image_format="JPEG", exif_time=None):
    exif = Image.Exif()
    if exif_time:
        exif.get_ifd(IFD.Exif)[Base.DateTimeOriginal] = exif_time
    return encode_image(Image.new("RGB", (64, 48), (level,) * 3), image_format, exif=exif)


def upload_file(name, content, seconds=0):
    """Write `content`, or an image of that grey level, with an mtime of `seconds` after START_TIME."""
    path = Path("yard", name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else encode_level(content))
    os.utime(path, (START_TIME + seconds,) * 2)
    return path


def commit_captures(config):
    """Yield each capture after committing its cursor, as the runner does."""
    with (
        closing(connect_register(config.out)) as connection,
        closing(iterate_captures(config, threading.Event())) as it,
    ):
        for capture in it:
            with write_transaction(connection):
                save_cursor(connection, capture)
            yield capture


def capture_once(*cameras):
    return list(commit_captures(create_config(*(cameras or [CAMERA]))))


def get_levels(captures):
    return [round(capture.pixels.mean()) for capture in captures]


@pytest.mark.parametrize(
    "files",
    [
        pytest.param([("z.jpg", 0), ("b/y.jpg", 60), ("a/x.JPG", 120)], id="mtime"),
        pytest.param([("9.jpg", 0.02), ("10.jpg", 0.01), ("11.jpg", 0)], id="copied series"),
        pytest.param([("98.jpg", 0), ("99.jpg", 60), ("00.jpg", 120)], id="wrapped counter"),
        pytest.param([("z.jpg", 0), ("y.jpg", 0.01), ("x.jpg", 0.02)], id="burst"),
        pytest.param(
            [("b_20260901_235900.jpg", 90), ("2026-09-02/00.01.00.jpg", 60), ("a/2026-09-02T00-02-00.jpg", 0)],
            id="path",
        ),
    ],
)
def test_directory_yields_capture_order(files):
    for level, (name, seconds) in enumerate(files):
        upload_file(name, level * 10, seconds)
    assert get_levels(capture_once()) == [0, 10, 20]
    assert capture_once() == []


def test_directory_prefers_exif_time():
    upload_file("1.jpg", encode_level(20, exif_time="2026:09:01 11:00:00"), 0)
    upload_file("2.jpg", encode_level(10, exif_time="2026:09:01 10:00:00"), 60)
    captures = capture_once()
    assert get_levels(captures) == [10, 20]
    assert captures[0].time == datetime(2026, 9, 1, 10).astimezone(UTC)


@pytest.mark.parametrize("exif_time", ["2000:01:01 00:00:00", "9999:12:31 23:59:59"])
def test_directory_ignores_implausible_times(exif_time):
    upload_file("1.jpg", encode_level(10, exif_time=exif_time), 1e10)
    (capture,) = capture_once()
    assert capture.time.timestamp() == pytest.approx(time.time(), abs=60)
    assert capture_once() == []


def test_directory_skips_other_files_without_writing():
    for name in (".1.jpg", "1.jpg.part", "@eaDir/1.jpg", "results/1.jpg", "results/.sa-yolo-output", "log.txt"):
        upload_file(name, 10)
    upload_file("é #1.jpg", 20)
    Path("yard/loop").symlink_to(".")
    states = {path: path.stat().st_ctime_ns for path in Path("yard").rglob("*")}
    assert get_levels(capture_once()) == [20]
    assert states == {path: path.stat().st_ctime_ns for path in Path("yard").rglob("*")}


@pytest.mark.parametrize("image_format", ["JPEG", "PNG"])
@pytest.mark.parametrize("is_preallocated", [False, True])
@pytest.mark.parametrize("fraction", [0, 0.3, 0.95])
def test_incomplete_file_waits_without_blocking(image_format, is_preallocated, fraction):
    content = encode_image(Image.effect_mandelbrot((256, 192), (-2, -1, 1, 1), 50), image_format)
    partial_content = content[: int(fraction * len(content))]
    upload_file("1.jpg", partial_content.ljust(len(content) * is_preallocated, b"\0"), 0)
    upload_file("2.jpg", 20, 60)
    assert get_levels(capture_once()) == [20]
    upload_file("1.jpg", content, 61)
    assert [capture.content for capture in capture_once()] == [content]


def test_overwritten_file_is_yielded_each_time():
    for seconds, level in enumerate([10, 20, 20, 10]):
        upload_file("latest.jpg", level, seconds)
        assert get_levels(capture_once()) == [level]


def test_moved_file_is_not_repeated():
    path = upload_file("1.jpg", 10)
    capture_once()
    shutil.copy2(path, "yard/2.jpg")  # a frozen camera
    assert get_levels(capture_once()) == [10]
    Path("yard/archive").mkdir()
    path.rename("yard/archive/1.jpg")
    assert capture_once() == []


def test_touched_file_is_not_repeated():
    upload_file("1.jpg", 10, 0)
    upload_file("2.jpg", 20, 60)
    capture_once()
    upload_file("1.jpg", 10, 120)
    assert capture_once() == []


@pytest.mark.parametrize(
    ("name", "seconds", "is_late"), [("1.jpg", -HOUR, True), ("9.jpg", -HOUR, False), ("1.jpg", -1e9, False)]
)
def test_file_with_old_timestamp_is_yielded(name, seconds, is_late):
    upload_file("5.jpg", 10)
    capture_once()
    upload_file(name, 20, seconds)
    assert [capture.is_late for capture in capture_once()] == [is_late]


def test_uncommitted_file_is_yielded_again():
    upload_file("1.jpg", 10)
    with closing(iterate_captures(create_config(CAMERA), threading.Event())) as captures:
        next(captures)
    assert get_levels(capture_once()) == [10]


def test_deleted_files_are_forgotten_after_expiry(monkeypatch):
    def count_rows():
        with closing(connect_register(Path("out"))) as connection:
            return connection.execute("SELECT count(*) FROM handled_files").fetchone()[0]

    path = upload_file("1.jpg", 10)
    upload_file("2.jpg", 20)
    capture_once()
    Path("yard").rename("unmounted")
    (outage,) = capture_once()
    assert "cannot list yard" in outage.detail
    monkeypatch.setattr(upload_index, "_MISSING_FILE_SECONDS", -1)
    Path("yard").mkdir()  # an empty mount point
    assert capture_once() == []
    Path("yard").rmdir()
    Path("unmounted").rename("yard")
    path.unlink()
    assert capture_once() == []
    assert count_rows() == 1


def test_incremental_scan_examines_only_new_and_recent_files(monkeypatch):
    monkeypatch.setattr(upload_index, "_RECENT_FILE_COUNT", 2)
    for index in range(20):
        upload_file(f"{index // 10}/{index}.jpg", 10, index)
    capture_once()
    with closing(connect_register(Path("out"))) as connection:
        index = upload_index.UploadIndex(connection, "yard", Path("yard"), lambda: None)
        index.scan_files(is_full=True)
        upload_file("1/20.jpg", 10, 20)
        upload_file("2/new/21.jpg", 10, 21)
        examined_paths = []
        monkeypatch.setattr(index, "_examine_file", examined_paths.append)
        index.scan_files(is_full=False)
    assert sorted(examined_paths) == [b"1/18.jpg", b"1/19.jpg", b"1/20.jpg", b"2/new/21.jpg"]


def test_incremental_scan_finds_each_file_of_large_directory(monkeypatch):
    monkeypatch.setattr(upload_index, "_MIN_BUCKETED_ENTRY_COUNT", 2)
    with closing(connect_register(create_config().out)) as connection:
        index = upload_index.UploadIndex(connection, "yard", Path("yard"), lambda: None)
        for file_count in range(1, 10):
            upload_file(f"{file_count}.jpg", 10, file_count)
            os.utime("yard", (file_count, file_count))
            index.scan_files(is_full=False)
            assert len(list(index.iterate_pending_files())) == file_count


def test_camera_without_uploads_becomes_overdue_across_runs(monkeypatch):
    Path("yard").mkdir()
    assert capture_once() == []
    later_time = time.time() + 27 * HOUR
    monkeypatch.setattr(time, "time", lambda: later_time)
    assert [outage.is_final for outage in capture_once()] == [True]


def test_blocked_file_system_is_reported(monkeypatch):
    upload_file("1.jpg", 10)
    monkeypatch.setattr(scheduler, "_IO_TIMEOUT_SECONDS", 0.1)
    release_event = threading.Event()
    monkeypatch.setattr(upload_index.UploadIndex, "_list_directory", lambda *_: release_event.wait(30))
    (outage,) = capture_once()
    release_event.set()
    assert (outage.detail, outage.is_final) == ("the directory's file system does not respond", True)


def test_running_source_reports_silence_then_resumes():
    upload_file("1.jpg", 10)
    config = create_config(CameraConfig("yard", Path("yard"), interval=0.01, timeout=0.3), once=False)
    with closing(commit_captures(config)) as captures:
        assert get_levels([next(captures)]) == [10]
        outage = next(captures)
        assert outage.is_final
        assert "no readable upload since" in outage.detail
        for name, level in (("1.jpg", 20), ("new/2.jpg", 30)):
            upload_file(name, level, level)
            assert get_levels([next(item for item in captures if isinstance(item, CapturedImage))]) == [level]


@pytest.mark.parametrize(
    ("times", "arrival_period", "expected_hours"),
    [
        pytest.param([0, 60], 1, 26, id="unknown rate"),
        pytest.param(range(0, 600, 60), 1, 0.05, id="every minute"),
        pytest.param([hour * HOUR + index / 10 for hour in range(6) for index in range(5)], 1, 3, id="hourly bursts"),
        pytest.param([hour * HOUR for hour in range(120) if not 50 < hour < 60], 1, 3, id="one outage"),
        pytest.param([hour * HOUR for hour in range(120) if 6 <= hour % 24 <= 18], 1, 15, id="daylight"),
        pytest.param([hour * HOUR for hour in range(120)], 24 * HOUR, 30, id="daily synchronization"),
    ],
)
def test_estimate_timeout_follows_upload_rate(times, arrival_period, expected_hours):
    history = UploadHistory()
    for seconds in times:
        history = history.add_upload(seconds, seconds - seconds % arrival_period, "1.jpg", now=1)
    assert history.estimate_timeout() / HOUR == pytest.approx(expected_hours, rel=0.01)


class CameraHandler(MockHandler):
    """The path selects the behaviour."""

    def do_GET(self):
        mode = self.path[1:].partition("?")[0]
        self.server.authorizations.append(self.headers.get("Authorization", ""))
        if mode in ("Basic", "Digest") and not self.is_authorized(mode):
            self.send_content(b"", 401, {"WWW-Authenticate": f'{mode} realm="r", nonce="n", qop="auth"'})
        elif mode in ("slow", "endless", "mjpeg"):
            self.send_response(200)
            if mode == "mjpeg":
                self.send_header("Content-Type", "multipart/x-mixed-replace; boundary=frame")
            self.end_headers()
            frame = b"--frame\r\nContent-Type: image/jpeg\r\n\r\n" + encode_level(90) + b"\r\n"
            with suppress(OSError):
                while True:
                    self.wfile.write({"slow": b"x", "endless": bytes(2**16), "mjpeg": frame * 10}[mode])
                    time.sleep(0.01)
        else:
            self.send_content(b"<html>" if mode == "html" else encode_level(90), 404 if mode == "missing" else 200)

    def is_authorized(self, mode):
        scheme, _, value = self.server.authorizations[-1].partition(" ")
        if scheme != mode or mode == "Basic":
            return scheme == mode and base64.b64decode(value) == b"ana:SECRET@"
        fields = parse_keqv_list(parse_http_list(value))
        first, last = (compute_md5(text) for text in ("ana:r:SECRET@", f"GET:{self.path}"))
        return fields["response"] == compute_md5(f"{first}:n:{fields['nc']}:{fields['cnonce']}:auth:{last}")


def compute_md5(text):
    return hashlib.md5(text.encode()).hexdigest()


@contextmanager
def serve_camera():
    with serve_http(CameraHandler) as server:
        server.authorizations = []
        yield server


def build_camera(server, mode, password="SECRET%40", **settings):
    return CameraConfig(mode, f"{server.url.replace('//', f'//ana:{password}@')}/{mode}?token=SECRET", **settings)


@pytest.mark.parametrize("mode", ["open", "Basic", "Digest", "mjpeg"])
def test_snapshot_source_yields_image(mode):
    with serve_camera() as server:
        (capture,) = capture_once(build_camera(server, mode))
    assert (get_levels([capture]), capture.source) == ([90], server.url)


@pytest.mark.parametrize(
    ("mode", "expected_detail"),
    [
        ("Basic", "401"),
        ("Digest", "401"),
        ("missing", "404"),
        ("html", "not a JPEG"),
        ("slow", "timed out"),
        ("endless", "limit"),
    ],
)
def test_snapshot_source_reports_failure(monkeypatch, mode, expected_detail):
    monkeypatch.setattr(network, "MAX_IMAGE_BYTES", 2**17)
    with serve_camera() as server:
        (capture,) = capture_once(build_camera(server, mode, "SECRET", timeout=0.3 if mode == "slow" else 30))
    assert expected_detail in capture.detail
    assert "SECRET" not in repr(capture)
    assert any(value.startswith("Basic") for value in server.authorizations) == (mode == "Basic")


def test_slow_source_does_not_delay_others():
    for index in range(3):
        upload_file(f"{index}.jpg", 10, index)
    with serve_camera() as server:
        cameras = [build_camera(server, "slow", timeout=2), build_camera(server, "open"), CAMERA]
        names = [capture.camera for capture in capture_once(*cameras)]
    assert (sorted(names[:-1]), names[-1]) == (["open", "yard", "yard", "yard"], "slow")


def test_rtsp_source_yields_key_frame():
    program = shutil.which("mediamtx") or pytest.skip("needs mediamtx, which conda-forge has")
    port = find_free_port()
    camera = CameraConfig("gate", f"rtsp://ana:SECRET@127.0.0.1:{port}/live")
    (outage,) = capture_once(camera)
    assert isinstance(outage, Unreachable)
    with run_rtsp_camera(program, port):
        (capture,) = capture_once(camera)
    assert get_levels([capture]) == pytest.approx([90], abs=3)
    assert "SECRET" not in outage.detail + capture.source
