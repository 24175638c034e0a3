"""`sa-yolo watch` as a user runs it: an ONNX export, no torch, an upload directory and a webhook on 127.0.0.1."""

import base64
import csv
import signal
from pathlib import Path

import numpy as np
from PIL import Image

from sa_yolo.io.images import decode_image
from tests.monitor.edge_support import read_events, serve_webhook, wait_until
from tests.support import draw_stain_scene, run_cli, start_python

WITHOUT_TORCH = "import sys; sys.modules['torch'] = None; from sa_yolo.cli import main; sys.exit(main())"


def upload_images(pixels, indices):
    Path("yard").mkdir(exist_ok=True)
    for index in indices:
        noise = np.random.default_rng(index).normal(0, 2, pixels.shape)
        Image.fromarray((pixels + noise).clip(0, 255).astype(np.uint8)).save(f"yard/{index}.jpg", quality=95)


def test_watch_delivers_events_across_restart_and_receiver_outage(exports):
    pixels, _ = draw_stain_scene()
    upload_images(pixels, range(4))
    with serve_webhook(lambda event: 503) as server:
        arguments = ["watch", exports["onnx"], "yard", "--out=out", f"--webhook={server.url}/SECRET", "--interval=0.1"]
        process = start_python("-c", WITHOUT_TORCH, *arguments, SA_YOLO_WEBHOOK_SECRET="SECRET")
        try:
            wait_until(lambda: server.requests or process.poll() is not None, timeout=300)
            upload_images(pixels * 0, range(4, 7))
            wait_until(
                lambda: process.poll() is not None or read_events()[-1]["type"] == "camera.unusable", timeout=300
            )
            run_cli("report", "out")
        finally:
            process.send_signal(signal.SIGTERM)
            output, errors = process.communicate(timeout=60)
        assert process.returncode == 0, errors
        assert "Cannot deliver to webhook" in errors
        assert "SECRET" not in output + errors
        assert not any(b"SECRET" in path.read_bytes() for path in Path("out").rglob("*") if path.is_file())

        server.get_status = lambda event: 200
        upload_images(pixels, range(7, 9))
        run_cli(*arguments, "--once")
    events = read_events()
    assert [event["type"] for event in events] == ["defect.new", "camera.unusable", "camera.restored"]
    assert [event["id"] for event in server.accepted] == [event["id"] for event in events]
    assert decode_image(base64.b64decode(server.accepted[0]["crop"])).size
    assert f"yard  defect.new  {events[0]['defect_id']}" in output
    with open("out/findings.csv", encoding="utf-8-sig") as file:
        assert [row["defect_id"] for row in csv.DictReader(file)] == [events[0]["defect_id"]]
