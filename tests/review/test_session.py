"""The review store, and the session's validation and conflict rules."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path
from tempfile import mkdtemp

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import sa_yolo
from benchmarks.findings.synthetic_flight import generate_texture
from sa_yolo.core.errors import UserError
from sa_yolo.data.formats import read_dataset
from sa_yolo.review.session import CheckEdit, EditConflictError, is_undecided
from sa_yolo.storage.review_records import ImageKey
from sa_yolo.storage.review_store import read_decisions
from tests.inspection.support import read_rows, save_image_entry
from tests.review.support import (
    build_edit,
    create_flight_results,
    create_repeated_defect_results,
    decide_box,
    draw_box,
    get_labels_by_stem,
    mark_checked,
    open_session,
    write_random_image,
    write_results,
)


def run_sql(script):
    Path("found").mkdir(exist_ok=True)
    with closing(sqlite3.connect("found/review.sqlite")) as database:
        database.executescript(script)


def test_store_reads_format_version_1():
    run_sql(Path(__file__).with_name("version_1.sql").read_text())
    write_random_image("flight/a.bmp")
    reviews = read_decisions(Path("found"))
    box = reviews[ImageKey("flight/a.bmp")].get_decision("crack", [40, 50, 80.04, 90.5])
    assert (box.status, box.class_name, box.made_by) == ("accepted", "rust", "person")
    assert (box.severity, box.note, box.who, box.time) == ("high", "flange", "second", "2027-01-04T10:05:00+00:00")
    assert [box.key for box in reviews[ImageKey("flight/a.bmp")].list_added_boxes()] == ["drawn 1"]
    assert reviews[ImageKey("b.mp4", 7)].get_decision("rust", [1, 2, 3, 4]).status == "rejected"
    assert get_labels_by_stem(read_dataset("found")) == {"a": [("crack", 1, 2, 30, 40), ("rust", 41, 50, 80, 90)]}


def test_store_rejects_invalid_file_without_modifying_it():
    run_sql("CREATE TABLE other (a)")
    with pytest.raises(UserError, match="not a file that `sa-yolo review` wrote"):
        read_decisions(Path("found"))
    run_sql("PRAGMA user_version = 4")
    with pytest.raises(UserError, match="format version 4"):
        read_decisions(Path("found"))
    Path("found/review.sqlite").write_text("no database " * 20)
    with pytest.raises(UserError, match="restore it"), open_session(create_flight_results()):
        pass
    assert Path("found/review.sqlite").read_text() == "no database " * 20


def test_made_by_tracks_changes_to_detection():
    with open_session(create_flight_results()) as session:
        image = session.dataset.images[1]
        made_by_values = []
        for changes in ({"note": "x"}, {"class_name": "rust"}, {"class_name": "crack"}, {"xyxy": (1, 1, 9, 9)}):
            decide_box(session, 1, 0, **changes)
            made_by_values.append(session.list_boxes(image)[0].made_by)
    assert made_by_values == ["model", "person", "model", "person"]


def test_concurrent_edits_conflict_only_on_stale_revision():
    with open_session(create_flight_results(), "ana") as first, open_session("found", "ben") as second:
        image = second.dataset.images[1]
        stale_boxes = second.list_boxes(image)
        decide_box(first, 1, 0, status="rejected")
        with pytest.raises(EditConflictError, match="ana changed this box"):
            second.apply_edits(image, [build_edit(stale_boxes[1]), build_edit(stale_boxes[0])])
        assert [box.status for box in second.list_boxes(image)] == ["rejected", "unchecked"]
        second.apply_edits(image, [build_edit(stale_boxes[1])])
        stale_revision = second.get_revision(image)
        draw_box(first, 1, "rust", (1, 1, 9, 9))
        with pytest.raises(EditConflictError, match="this image"):
            second.apply_edits(image, [], CheckEdit(stale_revision, image.file))
    review = read_decisions(Path("found"))[image.key]
    assert [box.who for box in review.boxes.values()] == ["ana", "ben", "ana"]
    assert not review.is_checked


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"xyxy": (5, 5, 5, 9)}, "area"), ({"xyxy": (5, 5, 321, 9)}, "inside"), ({"class_name": "x"}, "no class")],
)
def test_apply_edits_rejects_invalid_box(changes, message):
    with open_session(create_flight_results()) as session, pytest.raises(UserError, match=message):
        decide_box(session, 0, 1, **changes)


@settings(max_examples=10)
@given(st.lists(st.tuples(st.integers(0, 2), st.sampled_from(["accepted", "rejected", "unchecked", "check"]))))
def test_session_invariants_hold_for_any_edit_sequence(steps):
    directory = Path(mkdtemp(dir="."))
    if not Path("found").exists():
        create_flight_results()
    shutil.copy("found/detections.json", directory)
    with open_session(directory) as session:
        image = session.dataset.images[0]
        for box_index, status in steps[:8]:
            if status == "check":
                mark_checked(session, 0)
            else:
                decide_box(session, 0, box_index, status=status)
            assert not (session.get_review(image).is_checked and any(map(is_undecided, session.list_boxes(image))))
        assert read_decisions(directory) == {review.key: review for review in session.reviews}


def test_read_decisions_never_modifies_store():
    run_sql(Path(__file__).with_name("version_1.sql").read_text())
    with closing(sqlite3.connect("found/review.sqlite")) as database:
        database.execute("PRAGMA cache_size = 1")
        database.execute("UPDATE boxes SET note = zeroblob(1000000)")
        shutil.copytree("found", "killed")  # with the journal of an unfinished transaction
    for directory in (Path("found"), Path("killed")):
        before = {path: path.read_bytes() for path in directory.iterdir()}
        review = read_decisions(directory)[ImageKey("flight/a.bmp")]
        assert ([box.note for box in review.boxes.values()], review.content_id) == (["flange", ""], None)
        assert {path: path.read_bytes() for path in directory.iterdir()} == before


@pytest.mark.parametrize("is_file_unchanged", [True, False])
def test_session_migrates_format_version_1(is_file_unchanged):
    run_sql(Path(__file__).with_name("version_1.sql").read_text())
    write_random_image("flight/a.bmp")
    if not is_file_unchanged:
        Path("flight/a.bmp").write_bytes(Path("flight/a.bmp").read_bytes() + b"\0")
    before = read_decisions(Path("found"))
    with open_session(write_results([{"path": "flight/a.bmp", "boxes": []}], ("crack", "rust"))) as session:
        session.identify_reviewed_images()
        assert session.count_checked_images() == is_file_unchanged
        assert [review.boxes for review in session.reviews] == [review.boxes for review in before.values()]
        if not is_file_unchanged:
            mark_checked(session, 0)
        session.add_class("nest")
    Path("flight/a.bmp").rename("flight/z.bmp")
    (image,) = read_dataset("found").images
    assert (image.path.name, len(image.instances), image.unlabelled_classes) == ("z.bmp", 2, (2,))


def test_store_merges_rows_of_other_programs():
    with open_session(create_flight_results()) as session:
        decide_box(session, 1, 0)
        run_sql(
            """PRAGMA user_version = 1;
            INSERT INTO images VALUES (9, CAST('flight/b.jpg' AS BLOB), NULL, NULL, 320, 240);
            INSERT INTO boxes VALUES (NULL, 9, 'rust 200.0 20.0 260.0 60.0', 'rejected', 'rust', 200, 20, 260, 60,
                'finding', 'model', NULL, '', 'script', '2027-01-04T10:00:00+00:00')"""
        )
        session.reload_decisions()
        assert [box.who for box in session.list_boxes(session.dataset.images[1])] == ["ana", "script"]
    assert len(read_decisions(Path("found"))[ImageKey("flight/b.jpg")].boxes) == 2


def test_rename_class_merges_into_existing_class():
    with open_session(create_flight_results()) as session, open_session("found", "ben") as other_session:
        draw_box(session, 2, session.add_class("crak"), (1, 2, 30, 40))
        mark_checked(session, 2)
        other_session.rename_class("crak", "crack")
        with pytest.raises(UserError, match="comes from the model"):
            session.rename_class("crack", "other")
        assert session.class_names == ["tower", "crack", "rust"]
    (box,) = read_decisions(Path("found"))[ImageKey("flight/c.jpg")].boxes.values()
    assert (box.class_name, box.who) == ("crack", "ana")
    assert read_dataset("found").images[0].unlabelled_classes == ()


def test_check_refuses_to_accept_defect_rejected_in_other_view():
    with open_session(create_repeated_defect_results("rejected", review_time="9999-01-01T00:00:00+00:00")) as session:
        decide_box(session, 0, 0, status="rejected")
        with pytest.raises(EditConflictError, match="rejected elsewhere"):
            mark_checked(session, 1)
        decide_box(session, 0, 0, status="unchecked")  # the report's status is now stale
        mark_checked(session, 1)
    assert get_labels_by_stem(read_dataset("found")) == {"b": [("crack", 40, 50, 80, 90)]}


def test_review_of_report_keeps_inherited_rejection():
    pixels = generate_texture(320, 240, np.random.default_rng(0))
    for name in ("earlier", "later"):
        entry = save_image_entry(f"{name}-flight/a.jpg", pixels + (name == "later"), [("crack", 100, 100, 140, 130)])
        write_results([entry], directory=name)
    with open_session("earlier") as session:
        decide_box(session, 0, 0, status="rejected")
    sa_yolo.report("later", "report", since="earlier")
    with open_session("report") as session:
        (image,) = session.dataset.images
        context = session.get_defect_context(image, session.list_boxes(image)[0])
        assert context.defect.defect_id == read_rows("report/findings.csv")[0]["defect_id"]
        with pytest.raises(EditConflictError, match="rejected elsewhere"):
            mark_checked(session, 0)
        decide_box(session, 0, 0)
    assert ImageKey("later-flight/a.jpg") in read_decisions(Path("later"))
    Path("later").rename("moved")
    with pytest.raises(UserError, match="have been moved"), open_session("report"):
        pass
