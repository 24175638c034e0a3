"""The review page under conflicts, lost connections and a slow server: it loses no work and saves nothing unseen."""

from pathlib import Path

import pytest
from playwright.sync_api import expect

from sa_yolo.storage.review_records import ImageKey
from sa_yolo.storage.review_store import read_decisions
from tests.review.page_support import (
    disconnect_page,
    drag_mouse,
    expect_text,
    hold_writes,
    press_keys,
    read_box_decisions,
    read_statuses,
    wait_until_idle,
)
from tests.review.support import (
    create_flight_results,
    create_repeated_defect_results,
    decide_box,
    mark_checked,
    open_session,
    serve_directory,
)

FIRST_IMAGE = "flight/b.jpg"  # has the first two findings


@pytest.fixture
def page(open_page):
    with serve_directory(create_flight_results()) as link:
        yield open_page(link)


@pytest.fixture
def other_session(page):
    with open_session("found", "ben") as session:
        yield session


def test_undo_conflicts_with_edit_between_own_writes(page, other_session):
    press_keys(page, "a")
    other_session.reload_decisions()
    decide_box(other_session, 1, 0, severity="high", note="flange")
    press_keys(page, "bruu")
    expect_text(page, "#message", "changed this box")
    (box,) = read_box_decisions(FIRST_IMAGE)
    assert (box.status, box.severity, box.note) == ("accepted", "high", "flange")


def test_undo_keeps_other_reviewers_check(page, other_session):
    press_keys(page, "aar")
    other_session.reload_decisions()
    mark_checked(other_session, 0)
    press_keys(page, "uu")
    expect_text(page, "#message", "ben changed this image's checked mark")
    assert read_decisions(Path("found"))[ImageKey("flight/a.jpg")].is_checked
    assert read_statuses(FIRST_IMAGE) == ["accepted", "accepted"]
    page.click("#discard-undo")
    press_keys(page, "u")
    assert read_statuses(FIRST_IMAGE) == ["accepted", "unchecked"]


def test_undo_reverts_chain_of_own_writes(page):
    press_keys(page, "v3accuuuu")
    review = read_decisions(Path("found"))[ImageKey(FIRST_IMAGE)]
    states = [(box.status, box.class_name, box.severity) for box in review.boxes.values()]
    assert (states, review.is_checked) == ([("unchecked", "crack", None), ("unchecked", "rust", None)], False)
    expect(page.locator("#undo")).to_be_disabled()


def test_failed_undo_is_retried(page):
    press_keys(page, "aav")
    with disconnect_page(page):
        press_keys(page, "u")
        expect_text(page, "#message", "cannot be reached")
    press_keys(page, "u")
    assert read_box_decisions("flight/a.jpg")[0].severity is None
    assert read_statuses(FIRST_IMAGE) == ["accepted", "accepted"]


def test_second_line_of_note_runs_no_shortcuts(page):
    page.keyboard.type("nnear clamp\ncracked")
    press_keys(page, ["Enter"])
    assert [(box.status, box.note) for box in read_box_decisions(FIRST_IMAGE)] == [("unchecked", "near clamp\ncracked")]


def test_note_survives_lost_connection(page):
    with disconnect_page(page):
        page.keyboard.type("ncracked ")
        expect_text(page, "#message", "Your note is not saved yet")
        page.keyboard.type("cap")
        expect(page.locator("#note")).to_have_value("cracked cap")
    press_keys(page, ["Enter"])
    assert [(box.status, box.note) for box in read_box_decisions(FIRST_IMAGE)] == [("unchecked", "cracked cap")]


@pytest.mark.parametrize(
    ("other_note", "button", "expected"),
    [("", "#save-note", "cracked cap"), ("old", "#save-note", "cracked cap"), ("old", "#discard-note", "old")],
)
def test_note_survives_conflict(page, other_session, other_note, button, expected):
    decide_box(other_session, 1, 0, severity="high", note=other_note)
    page.keyboard.type("ncracked ")
    expect_text(page, "#message", "ben changed this box")
    page.keyboard.type("cap\n")
    wait_until_idle(page)
    expect(page.locator("#note")).to_have_value("cracked cap")
    if other_note:
        expect_text(page, "#message", other_note)
        assert read_box_decisions(FIRST_IMAGE)[0].note == other_note
        page.click(button)
        wait_until_idle(page)
    expect(page.locator("#note")).to_have_value(expected)
    assert [(box.severity, box.note) for box in read_box_decisions(FIRST_IMAGE)] == [("high", expected)]


def test_note_stays_with_its_box_when_page_advances(page):
    with hold_writes(page):
        page.keyboard.type("ancracked ")
    expect_text(page, "#note-target", "crack 0.90")
    page.keyboard.type("cap\n")
    wait_until_idle(page)
    assert [(box.status, box.note) for box in read_box_decisions(FIRST_IMAGE)] == [("accepted", "cracked cap")]


@pytest.mark.parametrize(("button", "expected"), [("#accept", "accepted"), ("#reject", "rejected")])
def test_double_click_decides_one_finding(page, button, expected):
    page.evaluate("() => { window.setTimeout = () => 0; }")  # the double-click interval lasts, however slow the test
    page.click(button)
    expect_text(page, "#box-title", "rust 0.40")
    page.mouse.down()  # the second click arrives after the next finding is shown
    page.mouse.up()
    wait_until_idle(page)
    assert read_statuses(FIRST_IMAGE) == [expected]


def test_keys_during_pending_write_decide_nothing_unseen(page):
    with hold_writes(page):
        page.keyboard.type("arv3acc")
        expect_text(page, "#pending", "Saving")
        expect(page.locator("#pending")).to_be_visible()
    expect_text(page, "#message", "ignored")
    expect(page.locator("#pending")).to_be_hidden()
    (review,) = read_decisions(Path("found")).values()
    assert [(box.status, box.class_name, box.severity) for box in review.boxes.values()] == [
        ("accepted", "crack", None)
    ]


def test_boxes_drawn_during_pending_write_are_saved(page):
    with hold_writes(page):
        page.keyboard.type("d1")
        drag_mouse(page, (100, 200), (150, 250))
        page.keyboard.type("3")
        drag_mouse(page, (200, 200), (250, 250))
        page.keyboard.type("vnsecond\n")
        expect(page.locator(".viewer-box")).to_have_count(4)
    states = [(box.class_name, box.severity, box.note) for box in read_box_decisions(FIRST_IMAGE)]
    assert states == [("tower", None, ""), ("rust", "low", "second")]


@pytest.mark.parametrize("is_inherited", [False, True])
def test_check_keeps_rejection_from_elsewhere(open_page, is_inherited):
    with serve_directory(create_repeated_defect_results("rejected" if is_inherited else "unchecked")) as link:
        page = open_page(link)
        press_keys(page, "" if is_inherited else "r")
        page.click("text=All images")
        wait_until_idle(page)
        press_keys(page, "s")
        expect_text(page, "#defect", "Defect D-17")
        expect_text(
            page, "#defect", "has this defect as rejected" if is_inherited else "Rejected by ana in flight/a.jpg"
        )
        expect_text(page, "#check", "Reject the 1 rejected elsewhere")
        press_keys(page, "c")
        expect_text(page, "#checked-count", "1 of 2")
    assert read_statuses("flight/b.jpg") == ["rejected"]


def test_check_requires_decision_when_views_disagree(open_page):
    with open_session(create_repeated_defect_results(view_count=3)) as session:
        decide_box(session, 1, 0, status="rejected")
        decide_box(session, 2, 0)
    with serve_directory("found") as link:
        page = open_page(link)
        page.click("text=All images")
        wait_until_idle(page)
        press_keys(page, "c")
        expect_text(page, "#message", "disagree")
    assert read_statuses("flight/a.jpg") == []
