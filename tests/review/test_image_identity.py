"""Decisions follow an image's content through renames, moves, geotagging and the reuse of its path."""

import json
import shutil
from pathlib import Path

import pytest

from sa_yolo.core.errors import UserError
from sa_yolo.data.formats import read_dataset
from sa_yolo.io import content_id
from sa_yolo.review import identity
from sa_yolo.storage.review_store import read_image_directories
from tests.review.support import (
    create_flight_results,
    draw_box,
    geotag_image,
    get_labels_by_stem,
    mark_checked,
    open_session,
    serve_directory,
    write_random_image,
    write_results,
)
from tests.review.test_server import send_request
from tests.support import run_cli, run_failing_cli

LABELS = [("crack", 1, 2, 30, 40)]
KINDS = ["results", "results without ids", "photos", "labels"]


def create_review(kind):
    """Draw a box on flight/a.jpg and check it, but not flight/b.jpg. Return the store's directory."""
    sources = ["flight/a.jpg", "flight/b.jpg"]
    for seed, source in enumerate(sources):
        write_random_image(source, seed)
    if kind == "labels":
        Path("flight/a.txt").touch()
        Path("flight/b.txt").write_text("0 0.5 0.5 0.1 0.1")
        Path("flight/classes.txt").write_text("crack")
    if kind.startswith("results"):
        ids = [{"content_id": content_id.compute_content_id(source)} if kind == "results" else {} for source in sources]
        write_results([{"path": source, "boxes": []} | entry for source, entry in zip(sources, ids, strict=True)])
    with open_session("found" if kind.startswith("results") else "flight") as session:
        draw_box(session, 0, session.add_class("crack"), LABELS[0][1:])
        mark_checked(session, 0)
        return session.dataset.directory


def read_checked_states(directory):
    """Return the box count and the picture's HTTP status of each image that the server shows as checked."""
    with serve_directory(directory) as link:
        image_count = json.loads(send_request(link, "overview")[1])["imageCount"]
        states = [json.loads(send_request(link, f"images/{index}")[1]) for index in range(image_count)]
        return [
            (len(state["boxes"]), send_request(link, f"pictures/{index}")[0])
            for index, state in enumerate(states)
            if state["checked"] or any(box["origin"] == "drawn" for box in state["boxes"])
        ]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("change", ["geotag", "rename", "rename and reuse", "move"])
def test_review_follows_changed_file(kind, change):
    directory = create_review(kind)
    geotag_image("flight/a.jpg")
    stem = "z" if "rename" in change else "a"
    Path("flight/a.jpg").rename(f"flight/{stem}.jpg")
    if kind == "labels":
        Path(f"flight/{stem}.txt").touch()
    if "reuse" in change:
        write_random_image("flight/a.jpg", seed=9)
    if change == "move":
        shutil.move("flight", "archive")
    run_cli("review", directory, "--export=yolo", "--out=set", *(["--images=archive"] if change == "move" else []))

    assert list(get_labels_by_stem(read_dataset("set")).values()) == [LABELS]
    labels = get_labels_by_stem(read_dataset(directory))
    assert [name for name, boxes in labels.items() if boxes == LABELS] == [stem]
    assert read_checked_states(directory) == [(1, 200)]
    assert read_image_directories(directory) == ([Path("archive").resolve()] if change == "move" else [])


@pytest.mark.parametrize("kind", KINDS)
def test_reused_path_inherits_nothing(kind, capsys):
    directory = create_review(kind)
    Path("archive").mkdir()
    shutil.move("flight/a.jpg", "archive/old.jpg")
    write_random_image("flight/a.jpg", seed=9)

    # Results still describe the old image, whose pixels are unavailable.
    assert read_checked_states(directory) == ([(1, 400)] if kind.startswith("results") else [])
    assert "--images" in run_failing_cli(capsys, "review", directory, "--export=coco", "--out=set")
    assert not Path("set").exists()
    if kind == "labels":
        assert get_labels_by_stem(read_dataset(directory))["a"] == []
    else:
        with pytest.raises(UserError, match="--images"):
            read_dataset(directory)
    run_cli("review", directory, "--export=coco", "--out=set", "--images=archive")
    assert list(get_labels_by_stem(read_dataset("set")).values()) == [LABELS]


def test_reused_path_keeps_both_reviews():
    directory = create_review("photos")
    shutil.move("flight/a.jpg", "old.jpg")
    write_random_image("flight/a.jpg", seed=9)
    with open_session("flight") as session:
        mark_checked(session, 0)
    shutil.move("old.jpg", "flight/old.jpg")
    assert get_labels_by_stem(read_dataset(directory)) == {"a": [], "old": LABELS}


def test_file_replaced_during_session_cannot_be_checked():
    with open_session(create_flight_results()) as session:
        session.image_loader.load_pixels(session.dataset.images[2])
        write_random_image("flight/c.jpg", seed=9)
        with pytest.raises(UserError, match="now holds another image"):
            mark_checked(session, 2)


def test_moved_directory_resumes_its_review():
    directory = create_review("photos")
    shutil.move("flight", "archive/flight")
    with open_session("archive/flight") as session:
        assert (session.dataset.directory, session.count_checked_images()) == (directory, 1)


def test_moved_images_without_content_ids_are_found_by_path_suffix(capsys):
    sources = ["flight/north/a.jpg", "flight/south/a.jpg"]
    for seed, source in enumerate(sources):
        write_random_image(source, seed)
    write_results([{"path": source, "boxes": []} for source in sources])
    shutil.move("flight", "archive")
    assert "--images" in run_failing_cli(capsys, "review", "found", "--export=cvat")
    run_cli("review", "found", "--export=cvat", "--images=archive", "--out=tasks")
    assert Path("tasks/images/a-2.jpg").read_bytes() == Path("archive/south/a.jpg").read_bytes()


def test_opening_review_reads_only_reviewed_files(monkeypatch):
    create_review("photos")
    read_names = []
    monkeypatch.setattr(
        identity, "compute_content_id", lambda path: read_names.append(path.name) or content_id.compute_content_id(path)
    )
    with open_session("flight") as session:
        assert read_names == []
        session.identify_reviewed_images()
    assert read_names == ["a.jpg"]
