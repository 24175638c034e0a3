"""Synthetic reports, and a browser page that must raise no error and make no network request."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import sa_yolo
from benchmarks.findings.synthetic_flight import ORIGIN, generate_texture, save_drone_image, write_detections
from sa_yolo.core.geodesy import apply_offset
from tests.reports.support import FINDING_COUNT, MARKUP, TOWER_COUNT


@pytest.fixture(scope="session")
def line_report(tmp_path_factory):
    """The directory of a report of 150 findings at 5 of 300 towers, which stand 300 m apart, far from the middle."""
    directory = tmp_path_factory.mktemp("line")
    random = np.random.default_rng(0)
    locations = {number: apply_offset(ORIGIN, np.array([300.0, 60.0]) * number) for number in range(1, TOWER_COUNT + 1)}
    entries = []
    for number, count in ((3, 5), (17, 10), (18, 0), (40, 5), (170, FINDING_COUNT - 30), (290, 10)):
        path = f"{'monday' if number < 100 else 'tuesday'}/{'a_long_name_' * 5}{number + 1000}.jpg"
        (directory / path).parent.mkdir(exist_ok=True)
        save_drone_image(generate_texture(320, 180, random), directory / path, locations[number], 0, pitch=-5)
        corners = [(20 * (index % 15), 20 * (index // 15)) for index in range(count)]
        boxes = [
            {"class": "flashover" if x else "crack", "xyxy": [x, y, x + 12, y + 12], "score": 0.6} for x, y in corners
        ]
        entries.append({"path": path, "width": 320, "height": 180, "boxes": boxes})
    for box, score in zip(entries[1]["boxes"], (0.8462, 0.4986, 0.5), strict=False):
        box["score"] = score
    entries[-1]["boxes"][1]["class"] = MARKUP
    entries.append({"path": "clean.mp4", "width": 9, "height": 9, "frame": 0, "seconds": 0, "boxes": []})
    write_detections(directory, entries, unfamiliar=True, problems=[{"path": MARKUP, "message": "unreadable"}])
    names = {number: f"Tower {number}" for number in locations} | {290: MARKUP.replace('"', '""')}
    lines = [f'"{names[number]}",{latitude},{longitude}' for number, (latitude, longitude) in locations.items()]
    (directory / "assets.csv").write_text("\n".join(["name,lat,lon", *lines]))
    return sa_yolo.report(directory, directory / "out", assets=directory / "assets.csv")[0]


@pytest.fixture
def open_report(browser):
    """Yield a function that opens the report.html of a directory at a URL fragment, or a copy of that file alone."""
    errors = []
    contexts = []

    def record_console_message(message):
        if message.type == "error" and "ERR_FILE_NOT_FOUND" not in message.text:
            errors.append(message.text)

    def open_report(directory, fragment="", is_alone=False, **options):
        path = Path(directory, "report.html")
        contexts.append(browser.new_context(**{"viewport": {"width": 1100, "height": 900}} | options))
        page = contexts[-1].new_page()
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", record_console_message)
        page.on("request", lambda request: request.url.startswith("http") and errors.append(request.url))
        page.goto(f"{Path(shutil.copy(path, 'alone.html') if is_alone else path).resolve().as_uri()}#{fragment}")
        return page

    yield open_report
    for context in contexts:
        context.close()
    assert errors == []


@pytest.fixture
def page(open_report, line_report):
    return open_report(line_report)
