"""The review server, started by each test on 127.0.0.1: authorization, served content and durability."""

import http.client
import io
import json
import subprocess
from contextlib import closing
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from PIL import Image

from sa_yolo.io.files import lock_output_directory
from sa_yolo.storage.review_store import read_decisions
from tests.review.support import (
    create_flight_results,
    serve_directory,
    serve_with_links,
    write_random_image,
    write_results,
)
from tests.support import run_failing_cli, start_python


def send_request(link, path, content=None, **headers):
    """Return the status and the body. A `path` without a leading slash is relative to the token's URL."""
    url = urlsplit(link)
    target = path if path.startswith("/") else url.path + path
    body = None if content is None else json.dumps(content)
    with closing(http.client.HTTPConnection(url.netloc)) as connection:
        connection.request("GET" if body is None else "POST", target, body, headers)
        response = connection.getresponse()
        return response.status, response.read()


def build_accept_edit(link, **changes):
    box = json.loads(send_request(link, "images/1")[1])["boxes"][0]
    return {"boxes": [box | {"status": "accepted"} | changes]}


@pytest.fixture
def link():
    with serve_directory(create_flight_results()) as link:
        yield link


def test_server_requires_same_origin_token(link):
    url = urlsplit(link)
    edit = build_accept_edit(link)
    assert url.hostname == "127.0.0.1"
    for path in ("/", "/pictures/0", "/wrong/pictures/0", f"{url.path[:-2]}/", "/%C3%A9/"):
        assert send_request(link, path)[0] == 403
    foreign_headers = [{"Host": f"site.example:{url.port}"}, {"Origin": "http://site.example"}, {"Origin": "null"}]
    for headers in [*foreign_headers, {"Origin": "http://127.0.0.1:1"}]:
        assert (send_request(link, "pictures/0", **headers)[0], send_request(link, "images/1", edit, **headers)[0]) == (
            403,
            403,
        )
    assert read_decisions(Path("found")) == {}
    assert send_request(link, "", Host=f"localhost:{url.port}")[0] == 200
    assert send_request(link, "images/1", edit, Origin=f"http://{url.netloc}")[0] == 200
    assert send_request(link, "images/1", edit)[0] == 409


def test_single_use_link_redirects_once():
    with serve_with_links(create_flight_results()) as links:
        assert [send_request(links.single_use, "")[0] for _ in range(2)] == [302, 403]


def test_server_serves_only_listed_images(link):
    write_random_image("flight/other.jpg")
    for path in ("pictures/3", "pictures/-1", "pictures/flight/other.jpg", "page/..%2Fserver.py", "review.sqlite"):
        assert send_request(link, path)[0] == 404
    assert Image.open(io.BytesIO(send_request(link, "pictures/0?region=10,20,110,70")[1])).size == (100, 50)
    assert send_request(link, "pictures/0?region=0,0,9999,9999")[0] == 400


def test_server_rejects_unreadable_or_replaced_image():
    Path("notes.txt").write_text("private words")
    write_random_image("small.jpg", size=(64, 48))
    images = [{"path": name, "boxes": []} for name in ("notes.txt", "small.jpg", "gone.jpg")]
    with serve_directory(write_results(images)) as link:
        for index, image in enumerate(images):
            status, body = send_request(link, f"pictures/{index}")
            assert (status, image["path"] in body.decode(), b"private" in body) == (400, True, False)
            assert send_request(link, f"images/{index}", {"boxes": [], "checked": True, "revision": 0})[0] == 400


def test_server_rejects_invalid_edits(link):
    invalid_changes = [
        {"status": "fine"},
        {"xyxy": [0, 0, float("nan"), 5]},
        {"severity": 3},
        {"note": "x" * 2001},
        {"key": 1},
    ]
    premature_check = {"boxes": [], "checked": True, "revision": 0}
    for edit in [
        [],
        {},
        {"boxes": [1]},
        premature_check,
        *(build_accept_edit(link, **changes) for changes in invalid_changes),
    ]:
        assert send_request(link, "images/1", edit)[0] == 400
    assert send_request(link, "classes", {"name": " "})[0] == 400
    assert read_decisions(Path("found")) == {}


def test_review_command_reports_port_in_use(link, capsys):
    assert "--port" in run_failing_cli(capsys, "review", "found", "--no-browser", "--port", urlsplit(link).port)


@pytest.mark.parametrize("stop_method", ["kill", "terminate"])
def test_review_command_persists_decisions_on_signal(stop_method):
    create_flight_results()
    with start_python("-m", "sa_yolo", "review", "found", "--no-browser", "--reviewer=ben") as process:
        try:
            link = process.stdout.readline().strip()
            assert send_request(link, "images/1", build_accept_edit(link, status="rejected", note="=1+1"))[0] == 200
        finally:
            getattr(process, stop_method)()
        process.communicate()
    (review,) = read_decisions(Path("found")).values()
    assert [(box.status, box.note, box.who) for box in review.boxes.values()] == [("rejected", "=1+1", "ben")]
    if stop_method == "terminate":
        assert "rejected" in Path("found/findings.csv").read_text()
        assert "'=1+1" in Path("found/findings.csv").read_text()


def test_two_review_commands_stop_together():
    create_flight_results()
    arguments = ("-m", "sa_yolo", "review", "found", "--no-browser", "--reviewer=ben")
    with start_python(*arguments) as first, start_python(*arguments) as second:
        try:
            link, _ = (process.stdout.readline().strip() for process in (first, second))
            assert send_request(link, "images/1", build_accept_edit(link, status="rejected"))[0] == 200
            with lock_output_directory(Path("found"), "report"):  # makes both reach the lock before either has it
                for process in (first, second):
                    process.terminate()
                with pytest.raises(subprocess.TimeoutExpired):
                    first.wait(2)
        except BaseException:
            for process in (first, second):
                process.kill()
            raise
        for process in (first, second):
            process.communicate()
    assert (first.returncode, second.returncode) == (0, 0)
    assert "rejected" in Path("found/findings.csv").read_text()
