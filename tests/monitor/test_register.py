import csv
import sqlite3
from contextlib import closing
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from benchmarks.monitor.simulation import Stain
from sa_yolo.core.errors import UserError
from sa_yolo.io import files
from sa_yolo.monitor.register import open_watch_register
from sa_yolo.monitor.retention import apply_retention
from sa_yolo.monitor.tracking.frames import encode_jpeg
from sa_yolo.reports import builder
from sa_yolo.review.loading import load_review_dataset
from sa_yolo.storage.review_records import BoxDecision
from sa_yolo.storage.review_store import ReviewStore
from tests.monitor.site import HEIGHT, OTHER_STAIN, STAIN, WIDTH, Site

NEW, GROWN, CLEARED = "defect.new", "defect.grown", "defect.cleared"


def read_findings(directory):
    with Path(directory, "findings.csv").open(encoding="utf-8-sig") as file:
        return {row["defect_id"]: row for row in csv.DictReader(file)}


def get_status(site):
    builder.report(site.directory)
    return read_findings(site.directory)[site.events[0].defect_id]["status"]


def list_queued_boxes(site):
    images = load_review_dataset(site.directory).images
    return [(image, box) for image in images for box in image.proposals if box.priority is not None]


def reject_in_review(site):
    ((image, box),) = list_queued_boxes(site)
    assert image.file.is_file()
    decision = BoxDecision(box.key, "rejected", box.class_name, box.xyxy, "finding", "model")
    with closing(ReviewStore(site.directory, create=True)) as store, store.write_transaction():
        store.add_decisions(image.key, (WIDTH, HEIGHT), [decision], None, "ana", image.content_id)


def reject_with_defects(site):
    builder.update_defects(site.directory, site.events[0].defect_id, "rejected")


def reject_in_separate_report(site):
    builder.report(site.directory, "separate")
    builder.update_defects("separate", site.events[0].defect_id, "rejected")


def test_report_keeps_the_register_and_follows_its_events(site):
    inode = (site.directory / "register.sqlite").stat().st_ino
    assert builder.report(site.directory)[0] == site.directory
    assert site.show(3, STAIN.scale_area(1.6), OTHER_STAIN) == [GROWN, NEW]
    assert site.show(4, STAIN.scale_area(1.6)) == [CLEARED]
    builder.report(site.directory)
    assert (site.directory / "register.sqlite").stat().st_ino == inode
    grown, cleared = (read_findings(site.directory)[event.defect_id] for event in site.events[1:3])
    assert (grown["size_change"], cleared["change"]) == ("larger", "not seen again")
    assert datetime.fromisoformat(grown["last_seen"]) - datetime.fromisoformat(grown["first_seen"]) == timedelta(
        minutes=8
    )
    assert (site.directory / grown["crop"]).is_file()


def test_report_loses_no_concurrent_append(site, monkeypatch):
    write_page = builder.page.write_page

    def append_and_write_page(*arguments):
        assert site.show(3, STAIN, OTHER_STAIN) == [NEW]
        write_page(*arguments)

    monkeypatch.setattr(builder.page, "write_page", append_and_write_page)
    reject_with_defects(site)
    statuses = {finding.defect_id: finding.review.status for finding in builder.read_defects(site.directory)[1]}
    assert statuses == {site.events[0].defect_id: "rejected", site.events[1].defect_id: "unchecked"}


@pytest.mark.parametrize("reject", [reject_in_review, reject_with_defects, reject_in_separate_report])
def test_rejected_spot_is_quiet_until_it_grows(site, reject):
    reject(site)
    assert site.show(4) + site.show(6, STAIN) == []
    assert get_status(site) == "rejected"
    assert site.show(5, STAIN.scale_area(1.5)) == [GROWN]
    assert site.events[-1].fields["reopened"]
    assert get_status(site) == "unchecked"


@pytest.mark.parametrize("reject", [reject_in_review, reject_with_defects])
def test_rejected_spot_is_new_if_its_appearance_changes(site, reject):
    reject(site)
    assert site.show(6, Stain(STAIN.ring, (0.1, 0.1, 0.1))) == [NEW]
    assert get_status(site) == "unchecked"
    assert [image.key.source for image, _ in list_queued_boxes(site)] == [site.events[-1].fields["image"]]


def test_returned_defect_is_reported_in_its_latest_state(site):
    types = []
    for area_factor in (1.6, 2.6, 4, 6.2):
        types += site.show(4, STAIN.scale_area(area_factor))
    assert types + site.show(4) + site.show(3, STAIN) == [*[GROWN] * 4, CLEARED, NEW]
    _, (finding,) = builder.read_defects(site.directory)
    assert finding.best.image.source == site.events[-1].fields["image"]
    assert (finding.growth, finding.area_ratio) == (1, None)
    reject_in_review(site)
    assert get_status(site) == "rejected"


def test_repaired_defect_reopens_only_after_the_repair(site):
    builder.update_defects(site.directory, site.events[0].defect_id, "repaired")
    assert site.show(5, STAIN, time=datetime.now(UTC) - timedelta(minutes=10)) == []
    assert get_status(site) == "repaired"
    assert site.show(5, STAIN, time=datetime.now(UTC) + timedelta(minutes=1)) == [NEW]
    assert site.events[-1].defect_id == site.events[0].defect_id
    assert get_status(site) == "unchecked"


def test_survey_inherits_ids_with_since(site):
    rendering = site.camera.render_image([STAIN])
    Path("found").mkdir()
    Path("survey.jpg").write_bytes(encode_jpeg(rendering.pixels))
    box = {"class": "oil", "score": 0.9, "xyxy": site.events[0].fields["xyxy"]}
    entry = {"path": "survey.jpg", "width": WIDTH, "height": HEIGHT, "boxes": [box]}
    files.write_json(Path("found/detections.json"), {"images": [entry], "problems": [], "complete": True})
    builder.report("found", "later", since=site.directory)
    assert read_findings("later")[site.events[0].defect_id]["change"] == "still there"
    with pytest.raises(UserError, match="report of other results"):
        builder.report("found", site.directory)
    with pytest.raises(UserError, match="reported alone"):
        builder.report(["found", site.directory])


@pytest.mark.parametrize(("age_days", "first_retained_index"), [(29, 0), (31, -1)])
def test_retention_deletes_only_old_closed_evidence(site, age_days, first_retained_index):
    site.show(4)
    site.show(3, OTHER_STAIN)
    site.close()
    builder.update_defects(site.directory, site.events[0].defect_id, "repaired")
    evidence_directory = site.directory / "images/yard"
    for name in ("20260101T000000Z-0123abcd.jpg", "notes.txt"):  # a kill's orphan, and a user's file
        (evidence_directory / name).touch()
    with open_watch_register(site.directory) as register:
        apply_retention(register, 30, datetime.now(UTC) + timedelta(days=age_days))
    expected = {site.directory / event.fields["image"] for event in site.events[first_retained_index:]}
    assert set(evidence_directory.iterdir()) == expected | {evidence_directory / "notes.txt"}
    assert get_status(site) == "repaired"


def test_stored_state_does_not_grow_without_events(site):
    def count_rows():
        with closing(sqlite3.connect(site.directory / "register.sqlite")) as database:
            tables = database.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall()
            return {name: database.execute(f"SELECT count(*) FROM {name}").fetchone() for (name,) in tables}

    expected = count_rows()
    site.show(10, STAIN)
    assert count_rows() == expected


def test_directory_is_locked_against_a_second_watcher(site):
    with pytest.raises(UserError, match="locked by another process"):
        Site(site.directory)


def test_directory_of_another_command_is_refused():
    Path("found").mkdir()
    Path("found/detections.json").touch()
    with pytest.raises(UserError, match=r"already holds detections\.json"):
        Site("found")
