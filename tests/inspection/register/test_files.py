"""Moved and changed images, failed reports, and unreadable registers."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from PIL import Image

import sa_yolo
from sa_yolo.io.content_id import compute_content_id
from sa_yolo.reports import page
from tests.inspection.register.support import (
    BOX,
    LARGE_BOX,
    add_decision,
    draw_scene,
    geotag_image,
    read_files,
    read_findings,
    run_report,
    save_jpeg,
    select_columns,
    write_results,
    write_survey,
)
from tests.support import run_cli, run_failing_cli


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif"])
def test_content_id_depends_on_pixels_alone(suffix):
    exif = Image.Exif()
    exif[0x010E] = "a description"
    Image.fromarray(draw_scene(1, 0)).save(f"plain{suffix}")
    Image.fromarray(draw_scene(1, 0)).save(f"tagged{suffix}", exif=exif)
    Image.fromarray(draw_scene(1, 1)).save(f"other{suffix}")
    plain, tagged, other = (compute_content_id(f"{name}{suffix}") for name in ("plain", "tagged", "other"))
    assert plain == tagged != other


@pytest.mark.parametrize("has_content_ids", [True, False])
def test_images_option_finds_moved_and_geotagged_image(capsys, has_content_ids):
    write_results("found", {"card/a.jpg": (draw_scene(1, 0), [("oil", BOX)])}, has_content_ids)
    moved_path = Path("archive/2027", "renamed.jpg" if has_content_ids else "a.jpg")
    moved_path.parent.mkdir(parents=True)
    geotag_image(shutil.move("card/a.jpg", moved_path))
    run_cli("report", "found", "--out=report")
    assert "--images" in capsys.readouterr().out
    (before,) = read_findings("report")
    run_cli("report", "found", "--out=report", "--images=archive")
    assert "missing" not in capsys.readouterr().out
    expected = [(before["defect_id"], "crops/000001.jpg", "46.5")]
    assert select_columns(read_findings("report"), "defect_id", "crop", "latitude") == expected


@pytest.mark.parametrize(("stain", "is_same_image"), [(BOX, True), (LARGE_BOX, False)])
def test_reencoded_image_is_accepted_only_if_it_matches_its_view(stain, is_same_image):
    write_survey(1)
    run_report(1)
    crop = Path("report-1/crops/000001.jpg").read_bytes()
    save_jpeg("flight-1/a.jpg", draw_scene(1, 1, stain))
    Image.open("flight-1/a.jpg").copy().save("flight-1/a.jpg", quality=70)
    geotag_image("flight-1/a.jpg")
    assert select_columns(run_report(1), "latitude") == [("46.5" if is_same_image else "",)]
    assert Path("report-1/crops/000001.jpg").read_bytes() == crop


@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt])
def test_failed_report_leaves_previous_one_untouched(monkeypatch, error):
    def raise_error(*_):
        raise error

    write_survey(1)
    run_report(1)
    before = read_files("report-1")
    add_decision("found-1", "flight-1/a.jpg", "accepted", xyxy=LARGE_BOX)
    with monkeypatch.context() as patch:
        patch.setattr(page, "write_page", raise_error)
        with pytest.raises(error):
            run_report(1)
    assert read_files("report-1") == before
    assert select_columns(run_report(1), "status", "x1") == [("accepted", "125.0")]


def test_report_removes_only_its_own_stale_pictures():
    write_survey(1)
    run_report(1)
    Path("report-1/crops/mine.jpg").touch()
    run_report(1, equipment=["oil"])
    assert [path.name for path in Path("report-1").rglob("*.jpg")] == ["mine.jpg"]


def test_register_keeps_views_of_first_and_last_two_surveys():
    for index in range(1, 5):
        write_survey(index)
        run_report(index)
    with closing(sqlite3.connect("report-4/register.sqlite")) as database:
        kinds = [name.partition("/")[0] for (name,) in database.execute("SELECT name FROM pictures")]
    assert (kinds.count("crops"), kinds.count("views")) == (4, 3)


@pytest.mark.parametrize(
    ("statement", "expected_message"),
    [("PRAGMA user_version = 99", "format version 99"), ("DROP TABLE events", "restore it from a backup")],
)
def test_unreadable_register_is_refused(capsys, statement, expected_message):
    for index in (1, 2):
        write_survey(index)
    sa_yolo.report("found-1", "report-1")
    with closing(sqlite3.connect("report-1/register.sqlite")) as database:
        database.execute(statement)
    assert expected_message in run_failing_cli(capsys, "report", "found-2", "--since=report-1", "--out=report-2")
