"""Stream tests, against servers that they start on 127.0.0.1."""

import io
import json
import shutil
import socket
import subprocess
import threading
import time
from contextlib import closing, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, HTTPServer
from itertools import islice
from pathlib import Path

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from sa_yolo.io.image_loading import UnreadableImageError
from sa_yolo.io.streams import ConnectionGap, read_stream, redact_address
from sa_yolo.io.video import read_video
from tests.io.test_video import encode_video
from tests.support import draw_stain_scene, run_failing_cli


@contextmanager
def run_http_server(*responders):
    """Pass each connection's socket file to the next responder. Yield the host and the request times."""
    pending_responders = list(responders)
    request_times = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            request_times.append(time.monotonic())
            with suppress(ConnectionError):
                (pending_responders.pop(0) if pending_responders else send_unavailable)(self.wfile)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"127.0.0.1:{server.server_port}", request_times
        server.shutdown()


def send_unavailable(output_file):
    output_file.write(b"HTTP/1.0 503 Busy\r\n\r\n")


def create_mjpeg_responder(frame_count, interval):
    """Return a responder that sends Motion JPEG, which has no timestamps."""
    jpeg = io.BytesIO()
    Image.fromarray(draw_stain_scene()[0]).save(jpeg, "JPEG", quality=95)
    part = b"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n%b\r\n" % (jpeg.tell(), jpeg.getvalue())

    def send_frames(output_file):
        output_file.write(b"HTTP/1.0 200 OK\r\nContent-Type: multipart/x-mixed-replace; boundary=frame\r\n\r\n")
        for _ in range(frame_count):
            output_file.write(part)
            time.sleep(interval)

    return send_frames


def collect_until_timeout(events, pause=0):
    collected = []
    with pytest.raises(UnreadableImageError, match="did not come back"):
        collected.extend(time.sleep(pause) or event for event in events)
    return collected


def test_read_stream_gives_slow_consumer_latest_frame():
    with run_http_server(create_mjpeg_responder(40, 0.01)) as (host, _):
        *frames, _ = collect_until_timeout(read_stream(f"http://{host}", reconnect_timeout=0), pause=0.15)
    assert len(frames) < 30
    assert frames[-1].frame_index == 39


def test_read_stream_reconnects_with_exponential_backoff():
    with run_http_server(
        create_mjpeg_responder(2, 0), send_unavailable, send_unavailable, create_mjpeg_responder(2, 0)
    ) as (host, request_times):
        events = read_stream(f"http://{host}", reconnect_timeout=60)
        with closing(events):
            gap = next(event for event in events if isinstance(event, ConnectionGap) and event.end)
            after = next(events)
    assert (np.diff(request_times[:4]) >= [0.25, 0.5, 1]).all()
    assert gap.end - gap.start >= 1.75
    assert after.seconds >= gap.end


@pytest.mark.parametrize("name", ["a.mkv", "a.ts"])
def test_read_stream_reads_served_recording_once(name):
    encode_video(name, count=12)
    content = Path(name).read_bytes()
    response = b"HTTP/1.0 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(content), content)
    with run_http_server(lambda output_file: output_file.write(response)) as (host, _):
        assert [frame.frame_index for frame in read_stream(f"http://{host}/{name}", reconnect_timeout=0)] == list(
            range(12)
        )


def test_predict_records_stream_timeline_without_credentials(exports, capsys):
    with run_http_server(create_mjpeg_responder(6, 0.2), create_mjpeg_responder(2, 0.2)) as (host, request_times):
        address = f"http://admin:SECRET@{host}/live/SECRET?key=SECRET"
        console = run_failing_cli(
            capsys, "predict", exports["onnx"], address, "--out=out", "--reconnect=0.3", "--labels=voc"
        )
        console += run_failing_cli(capsys, "predict", exports["onnx"], address, "--out=refused")
    console += run_failing_cli(capsys, "predict", exports["onnx"], "rtmpx://127.0.0.1/live/SECRET")
    result = json.loads(Path("out/detections.json").read_text())
    closed_gap, open_gap = result["gaps"]
    assert (closed_gap["end"] - closed_gap["start"] >= 0.25, open_gap["end"], result["complete"]) == (True, None, False)

    times = [image["seconds"] for image in result["images"]]
    assert times[-1] == pytest.approx(request_times[1] - request_times[0] + 0.2, abs=0.6)
    (video,) = Path("out/pictures").iterdir()
    assert [frame.seconds for frame in read_video(str(video))] == pytest.approx(times, abs=0.001)

    assert "SECRET" not in console
    for path in Path().rglob("*"):
        assert "SECRET" not in str(path)
        assert path.is_dir() or b"SECRET" not in path.read_bytes()


@given(st.text("ab1:/@?#&=;%", max_size=8), st.text("ab1:/@?#&=;%", max_size=8))
def test_redact_address_removes_secrets(password, path):
    name = redact_address(f"rtsp://user:{password}@cam:554/{path}")
    assert name in ("rtsp://cam:554", "rtsp://stream")


def publish_stream(address, stop_event):
    """Publish H.264 at 20 fps until `stop_event` is set."""
    with av.open(address, "w", "rtsp", container_options={"rtsp_transport": "tcp"}) as container:
        stream = container.add_stream("libx264", 20, {"tune": "zerolatency", "g": "5"}, width=64, height=48)
        while not stop_event.wait(0.05):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.full((48, 64, 3), 90, np.uint8), "rgb24")))


@contextmanager
def run_rtsp_camera(program, port):
    settings = {"rtspAddress": f"127.0.0.1:{port}", "rtspTransports": ["tcp"], "paths": {"all_others": {}}}
    settings |= dict.fromkeys(("rtmp", "hls", "webrtc", "srt"), False)
    Path("server.yml").write_text(json.dumps(settings))
    stop_event = threading.Event()
    publisher = threading.Thread(target=publish_stream, args=(f"rtsp://127.0.0.1:{port}/live", stop_event))
    with subprocess.Popen([program, "server.yml"], stdout=subprocess.PIPE, text=True) as server:
        try:
            assert any("[RTSP]" in line for line in server.stdout)
            publisher.start()
            assert any("is publishing" in line for line in server.stdout)
            yield
        finally:
            stop_event.set()
            if publisher.is_alive():
                publisher.join()
            server.kill()


def test_read_stream_reconnects_after_rtsp_server_restart():
    program = shutil.which("mediamtx") or pytest.skip("needs mediamtx, which conda-forge has")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    with closing(read_stream(f"rtsp://127.0.0.1:{port}/live")) as events:
        with run_rtsp_camera(program, port):
            before = list(islice(events, 8))
        gap_start_event = next(event for event in events if isinstance(event, ConnectionGap))
        with run_rtsp_camera(program, port):
            gap, after = islice(events, 2)
    assert all(abs(frame.pixels.mean() - 90) < 3 for frame in [*before, after])
    assert before[-1].seconds - before[2].seconds == pytest.approx(
        (before[-1].frame_index - before[2].frame_index) / 20
    )
    assert gap_start_event == ConnectionGap(gap.start)
    assert before[-1].seconds <= gap.start < gap.end <= after.seconds
