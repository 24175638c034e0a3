"""The three kinds of directory that `review` loads, and the order of their queues."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sa_yolo.data.formats import read_dataset
from sa_yolo.reports.builder import refresh_report
from sa_yolo.review import queues
from sa_yolo.review.active_learning import compute_uncertainty, rank_unchecked_images
from sa_yolo.review.dataset import BoxProposal
from sa_yolo.review.label_errors import find_label_errors
from sa_yolo.storage.review_store import read_decisions
from tests.review.support import (
    build_box_record,
    create_flight_results,
    decide_box,
    draw_box,
    get_labels_by_stem,
    mark_checked,
    open_session,
    write_random_image,
    write_results,
)
from tests.support import run_failing_cli


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def test_triage_queue_ranks_defects_by_image_score():
    with open_session(create_flight_results()) as session:
        decide_box(session, 1, 1)
        entries = [
            (entry.image_index, entry.key.split()[0], entry.is_done) for entry in queues.build_triage_queue(session)
        ]
        assert entries == [(1, "crack", False), (1, "rust", True), (0, "crack", False)]
        assert [entry.key for entry in queues.build_triage_queue(session, near_misses=True)] == [
            "crack 150.0 150.0 190.0 180.0"
        ]


def test_triage_queue_shows_tracked_defect_once():
    frames = [
        {
            "path": "a.mp4",
            "frame": index,
            "seconds": index / 10,
            "boxes": [build_box_record("crack", score, 1.25, 2, 30, 40.05)],
        }
        for index, score in enumerate([0.5, 0.9, 0.6])
    ]
    for frame in frames:
        frame["boxes"][0]["track"] = 1
    refresh_report(write_results(frames))
    with open_session("found") as session:
        assert [entry.image_index for entry in queues.build_triage_queue(session)] == [1]
        decide_box(session, 1, 0, status="rejected")
    refresh_report(Path("found"))
    assert "rejected" in Path("found/findings.csv").read_text()
    with open_session("found") as session:
        assert [(entry.image_index, entry.is_done) for entry in queues.build_triage_queue(session)] == [(1, True)]


def test_unlabelled_review_resumes_without_modifying_images():
    for directory in ("north/flight", "south/flight"):
        write_random_image(f"{directory}/a.jpg")
        write_random_image(f"{directory}/b.png", seed=1)
    Path("north/flight/broken.jpg").write_text("not an image")
    before = read_files("north")
    with open_session("north/flight") as session:
        assert "broken.jpg" in session.dataset.warnings[0]
        assert len(queues.build_active_learning_queue(session.dataset, queues.build_image_queue(session))) == 2
        draw_box(session, 1, session.add_class(" crack "), (1, 2, 30, 40))
        mark_checked(session, 1)
    for directory, checked_count in (("south/flight", 0), ("north/flight", 1), ("runs/review-flight", 1)):
        with open_session(directory) as session:
            assert sum(entry.is_done for entry in queues.build_image_queue(session)) == checked_count
    assert get_labels_by_stem(read_dataset("runs/review-flight")) == {"b": [("crack", 1, 2, 30, 40)]}
    assert read_files("north") == before


@pytest.mark.parametrize(("row", "is_applied"), [("0 .512 .512 .212 .212", True), ("0 .6 .512 .212 .212", False)])
def test_correction_survives_rounding_of_labels(row, is_applied):
    write_random_image("set/images/a.jpg")
    Path("set/labels").mkdir()
    Path("set/classes.txt").write_text("crack\n")
    Path("set/labels/a.txt").write_text("0 .5124 .5124 .2124 .2104\n")
    with open_session("set") as session:
        decide_box(session, 0, 0, status="rejected")
    Path("set/labels/a.txt").write_text(row)
    dataset = read_dataset("runs/review-set")
    assert (not get_labels_by_stem(dataset)["a"], "not applied" not in str(dataset.problems)) == (is_applied,) * 2
    with open_session("set") as session:
        (box,) = session.list_boxes(session.dataset.images[0])
        assert (box.status == "rejected") == is_applied


def test_find_label_errors_ranks_error_types():
    def build_proposal(left, name, origin="label", score=None, width=10):
        return BoxProposal(name, (left, 0, left + width, 10), origin, score)

    labels = [
        build_proposal(0, "crack"),
        build_proposal(20, "crack"),
        build_proposal(40, "crack"),
        build_proposal(80, "crack"),
        build_proposal(100, "crack"),
    ]
    detections = [
        build_proposal(0, "crack", "finding", 0.9),
        build_proposal(20, "rust", "finding", 0.8),
        build_proposal(40, "crack", "finding", 0.9, 30),
    ]
    detections += [
        build_proposal(100, "crack", "near miss", 0.1),
        build_proposal(120, "rust", "finding", 0.95),
        build_proposal(140, "rust", "near miss", 0.1),
    ]
    errors = sorted(
        (proposal for proposal in find_label_errors(labels, detections) if proposal.priority),
        key=lambda proposal: -proposal.priority,
    )
    assert [proposal.xyxy[0] for proposal in errors] == [120, 20, 40, 80]
    for proposal, expected in zip(errors, ("no label", "for rust", "differently", "does not find"), strict=True):
        assert expected in proposal.reason
    assert find_label_errors([], []) == []


def test_dataset_review_corrects_labels_found_by_model(exports, demo_scenes):
    source = read_dataset(demo_scenes)
    images = [image for image in source.splits["train"] if len(image.instances) == 1][:5]
    for image, split in zip(images, ["train"] * 4 + ["val"], strict=True):
        for part in ("images", "labels"):
            Path("set", part, split).mkdir(parents=True, exist_ok=True)
        shutil.copy(image.path, f"set/images/{split}")
        shutil.copy(next(demo_scenes.glob(f"labels/**/{image.path.stem}.txt")), f"set/labels/{split}")
    Path("set/classes.txt").write_text("\n".join(source.class_names))
    ground_truth = get_labels_by_stem(read_dataset("set"))
    Path(f"set/labels/train/{images[1].path.stem}.txt").write_text("")
    before = read_files("set")

    with open_session("set", model=exports["onnx"]) as session:
        assert queues.build_triage_queue(session)[0].image_index == 1
        decide_box(session, 1, 0, xyxy=ground_truth[images[1].path.stem][0][1:])
        decide_box(session, 2, 0, status="rejected")
        decide_box(session, 3, 0, xyxy=(1, 2, 30, 40))
        decide_box(session, 4, 0)
    corrected = read_dataset("runs/review-set")
    changes = {images[2].path.stem: [], images[3].path.stem: [(source.class_names[0], 1, 2, 30, 40)]}
    assert get_labels_by_stem(corrected) == ground_truth | changes
    assert [len(corrected.splits[split]) for split in ("train", "val")] == [4, 1]
    assert read_files("set") == before


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["nowhere"], "does not exist"),
        (["flight", "--out=flight"], "never writes"),
        (["flight", "--model=m.onnx"], "sa-yolo predict"),
        (["found", "--model=m.onnx"], "Omit --model"),
        (["found", "--out=x"], "Omit --out"),
        (["found", "--export=yolo"], "wholly checked"),
        (["found", "--port=70000"], "--port"),
    ],
)
def test_review_command_reports_usage_errors(capsys, arguments, expected):
    create_flight_results()
    assert expected in run_failing_cli(capsys, "review", *arguments, "--no-browser")
    assert read_decisions(Path("flight")) == {}


def test_active_learning_covers_clusters_by_uncertainty():
    descriptors = np.repeat(np.eye(3), 4, axis=0) + np.random.default_rng(0).normal(0, 0.01, (12, 3))
    zeros = np.zeros(12)
    none_checked = np.zeros(12, bool)
    uncertainties = np.repeat([0, compute_uncertainty([0.29], [0.3]), compute_uncertainty([0.99], [0.3])], 4)
    assert [index // 4 for index in rank_unchecked_images(descriptors, uncertainties, zeros, none_checked)[:3]] == [
        1,
        2,
        0,
    ]
    assert rank_unchecked_images(descriptors, zeros, np.repeat([1, 1, 9], 4), none_checked)[0] // 4 == 2
    assert rank_unchecked_images(descriptors, uncertainties, zeros, np.isin(np.arange(12), [4, 8]))[0] // 4 == 0


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3), st.booleans()), min_size=1, max_size=12))
def test_active_learning_lists_each_unchecked_image_once(images):
    descriptors, uncertainties, is_checked = map(np.array, zip(*images, strict=True))
    order = rank_unchecked_images(descriptors[:, None].astype(float), uncertainties, uncertainties, is_checked)
    assert sorted(order) == np.flatnonzero(~is_checked).tolist()
