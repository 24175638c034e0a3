"""The review page in a real browser, by keyboard, mouse and touch."""

from pathlib import Path

import pytest
from playwright.sync_api import expect

from sa_yolo.data.formats import read_dataset
from sa_yolo.storage.review_store import read_decisions
from tests.inspection.support import read_rows
from tests.review.page_support import (
    add_classes,
    drag_mouse,
    expect_text,
    get_selected_bounds,
    press_keys,
    read_box_decisions,
    wait_until_idle,
)
from tests.review.support import (
    MARKUP,
    build_box_record,
    create_flight_results,
    create_repeated_defect_results,
    decide_box,
    get_labels_by_stem,
    open_session,
    serve_directory,
    write_random_image,
    write_results,
)


def test_page_keyboard_triage_workflow(open_page):
    with serve_directory(create_flight_results(MARKUP)) as link:
        page = open_page(link)
        expect_text(page, "#box-title", "crack 0.90")
        page.keyboard.type(f"vvn{MARKUP}\n")
        press_keys(page, "ar")
        expect_text(page, "#progress", "1 left")
        page.keyboard.press("u")
        expect_text(page, "#box-title", f"{MARKUP} 0.40")
        expect_text(page, "#progress", "2 left")
        page.keyboard.type("2as")
        expect_text(page, "#message", "skipped")
        first, second = read_box_decisions("flight/b.jpg")
        assert (first.status, first.severity, first.note, first.made_by) == ("accepted", "medium", MARKUP, "model")
        assert (second.status, second.class_name, second.made_by) == ("accepted", "crack", "person")

        page.keyboard.type("nhalf a note")
        page.reload()
        expect_text(page, "#box-title", "crack 0.60")
        other_page = open_page(link)
        expect(other_page.locator("#note")).to_have_value("half a note")
        other_page.keyboard.press("r")
        expect_text(other_page, "#message", "done")
        page.keyboard.press("a")
        expect_text(page, "#message", "ana changed this box in another tab")
        expect_text(page, "#box-details", "Rejected by ana")

        page.click("text=Near misses")
        expect_text(page, "#box-title", "crack 0.20")
        press_keys(page, "ac")
        expect_text(page, "#message", "Look over the whole image")
        page.keyboard.press("c")
        expect_text(page, "#checked-count", "1 of 3")
        assert get_labels_by_stem(read_dataset("found")) == {
            "a": [("crack", 150, 150, 190, 180), ("tower", 5, 5, 300, 230)]
        }
        page.keyboard.press("u")
        expect_text(page, "#checked-count", "0 of 3")
        assert (page.title(), page.locator("img").count()) == ("Review of found", 0)
    page.keyboard.press("r")
    expect_text(page, "#message", "has stopped")


def test_page_mouse_edits_use_original_pixels(open_page):
    write_random_image("flight/a.jpg", size=(3400, 1700))
    image = {
        "path": "flight/a.jpg",
        "width": 3400,
        "height": 1700,
        "boxes": [build_box_record("crack", 0.9, 2000, 900, 2100, 950)],
    }
    with serve_directory(write_results([image])) as link:
        page = open_page(link)
        bounds = get_selected_bounds(page)
        left, top, scale = bounds["x"], bounds["y"], bounds["width"] / 100
        assert scale > 2
        drag_mouse(page, (left + 20, top + 20), (left + 20 + 10 * scale, top + 20))
        expect_text(page, "#box-details", "edited")
        corner = (left + 110 * scale + 6, top + 50 * scale + 6)
        drag_mouse(page, corner, (corner[0], corner[1] + 20 * scale))
        page.click("#draw")
        drag_mouse(page, (left - 50 * scale, top), (left - 30 * scale, top + 30 * scale))
        expect_text(page, "#box-details", "Drawn")
        moved, drawn = read_box_decisions("flight/a.jpg")
        assert moved.xyxy == pytest.approx((2010, 900, 2110, 970), abs=1)
        assert drawn.xyxy == pytest.approx((1950, 900, 1970, 930), abs=1)
        assert drawn.class_name == "crack"  # the current finding's class, not the first class
        with page.expect_request("**/pictures/0?region=*"):
            page.mouse.wheel(0, 200)
        assert get_selected_bounds(page)["width"] < 19 * scale


def test_page_supports_touch_labelling(open_page, chromium_only):
    write_random_image("flight/a.jpg")
    with serve_directory("flight") as link:
        page = open_page(link, viewport={"width": 768, "height": 1024}, has_touch=True, is_mobile=True)
        device = page.context.new_cdp_session(page)

        def swipe_fingers(starts, ends):
            for event_type, points in (("touchStart", starts), ("touchMove", ends), ("touchEnd", [])):
                fingers = [{"x": x, "y": y, "id": index} for index, (x, y) in enumerate(points)]
                device.send("Input.dispatchTouchEvent", {"type": event_type, "touchPoints": fingers})

        page.fill("#new-class", "crack")
        page.tap("#add-class")
        expect_text(page, "#classes", "crack")
        wait_until_idle(page)
        viewer = page.locator("#viewer").bounding_box()
        scale = min((viewer["width"] - 28) / 320, (viewer["height"] - 28) / 240)  # 28 is the margin for handles
        swipe_fingers([(240, 300)], [(480, 420)])
        expect_text(page, "#box-title", "crack")
        assert page.evaluate("document.documentElement.scrollWidth") == 768
        swipe_fingers([(300, 350), (400, 350)], [(250, 350), (450, 350)])
        assert get_selected_bounds(page)["width"] == pytest.approx(480, abs=5)
        page.tap("#check")
        expect_text(page, "#checked-count", "1 of 1")
    ((name, x1, y1, x2, y2),) = get_labels_by_stem(read_dataset("runs/review-flight"))["a"]
    assert name == "crack"
    assert (x1, x2, y2 - y1) == pytest.approx((160 - 144 / scale, 160 + 96 / scale, 120 / scale), abs=2)


def test_page_secondary_controls(open_page):
    with serve_directory(create_flight_results()) as link:
        page = open_page(link)
        page.keyboard.press("j")
        expect_text(page, "#box-title", "rust 0.40")
        page.keyboard.press("Shift+ArrowRight")
        expect_text(page, "#box-details", "edited")
        page.locator("#place").select_text()
        page.keyboard.type("3\n")
        expect_text(page, "#box-title", "crack 0.60")
        page.keyboard.type("0zm")
        expect(page.locator(".viewer-box")).to_have_count(3)
        press_keys(page, "bd")
        expect(page.locator("#draw")).to_have_attribute("aria-pressed", "true")
        page.keyboard.press("Enter")
        expect_text(page, "#box-details", "Drawn")
        page.click("#open-dialog")
        page.click("text=Unchecked images for CVAT")
        expect_text(page, "#file-message", "Wrote 3 image(s)")
        page.click("#close-dialog")
        expect(page.locator("#export-dialog")).to_be_hidden()
    assert [box.origin for box in read_box_decisions("flight/b.jpg")] == ["finding", "drawn"]


def test_drag_inside_box_pans_when_edges_are_off_screen(open_page):
    with serve_directory(create_flight_results()) as link:
        page = open_page(link)
        for zoom_keys in ("++++", "+"):  # the box fills the view, and then extends beyond it
            press_keys(page, zoom_keys)
            before = get_selected_bounds(page)
            drag_mouse(page, (450, 400), (500, 400))
            wait_until_idle(page)
            assert get_selected_bounds(page)["x"] > before["x"] + 20
    assert read_box_decisions("flight/b.jpg") == []


def test_drawn_box_gets_highlighted_class(open_page):
    write_random_image("flight/a.jpg")
    highlighted_classes = []

    def draw_box():
        highlighted_classes.append(page.get_attribute("#classes [aria-pressed=true]", "value"))
        left = 100 + 60 * len(highlighted_classes)
        drag_mouse(page, (left, 300), (left + 30, 330))
        wait_until_idle(page)

    with serve_directory("flight") as link:
        page = open_page(link)
        add_classes(page, "crack", "rust")
        for key in "12":
            press_keys(page, key)
            draw_box()
        page.reload()
        expect(page.locator(".viewer-box")).to_have_count(2)
        draw_box()
        add_classes(page, "nest")
        draw_box()
        page.mouse.click(175, 315)  # a class relabels a box that was selected explicitly, until Esc
        press_keys(page, ["2", "Escape", "3"])
    assert highlighted_classes == ["crack", "rust", "crack", "nest"]
    stored_classes = [box.class_name for box in read_box_decisions("a.jpg", "runs/review-flight")]
    assert stored_classes == ["rust", *highlighted_classes[1:]]


def test_note_without_box_runs_no_shortcuts(open_page):
    write_random_image("flight/a.jpg")
    with serve_directory("flight") as link:
        page = open_page(link)
        press_keys(page, "ncrack")
        expect_text(page, "#message", "A note needs a box")
    assert read_decisions(Path("runs/review-flight")) == {}


def test_added_class_is_unlabelled_until_image_is_checked_again(open_page):
    for seed, name in enumerate("ab"):
        write_random_image(f"flight/{name}.jpg", seed)
    with serve_directory("flight") as link:
        page = open_page(link)
        add_classes(page, "crack")
        press_keys(page, "cc")
        add_classes(page, "nest")
        expect_text(page, "#progress", "2 left")
        expect_text(page, "#check", "checked for nest too")
        press_keys(page, "c")
        assert sorted(image.unlabelled_classes for image in read_dataset("runs/review-flight").images) == [(), (1,)]
        press_keys(page, "u")
        assert [image.unlabelled_classes for image in read_dataset("runs/review-flight").images] == [(1,), (1,)]


def test_class_dialog_renames_and_removes(open_page):
    with serve_directory(create_flight_results()) as link:
        page = open_page(link)
        add_classes(page, "nets", "typo")
        press_keys(page, "4")
        page.click("#edit-classes")
        page.locator("#class-rows >> text=Remove").first.click()
        expect_text(page, "#class-message", "1 box(es) have it")
        page.locator("#class-rows >> text=Remove").last.click()
        expect(page.locator("#class-rows input")).to_have_count(1)
        page.fill("#class-rows input", "nest")
        page.click("#class-rows >> text=Rename")
        expect(page.locator("#classes button")).to_have_text(["tower 1", "crack 2", "rust 3", "nest 4"])
        expect_text(page, "#box-title", "nest")
    assert [box.class_name for box in read_box_decisions("flight/b.jpg")] == ["nest"]


def test_overview_avoids_box_in_corner(open_page):
    write_random_image("flight/a.jpg", size=(1600, 1200))
    boxes = [build_box_record("crack", 0.9, 1560, 1160, 1595, 1195)]
    with serve_directory(
        write_results([{"path": "flight/a.jpg", "width": 1600, "height": 1200, "boxes": boxes}])
    ) as link:
        page = open_page(link)
        overview = page.locator(".viewer-overview").bounding_box()
        assert overview["x"] + overview["width"] < get_selected_bounds(page)["x"]


def test_back_returns_to_last_decision(open_page):
    with open_session(create_flight_results()) as session:
        decide_box(session, 1, 1)
    with serve_directory("found") as link:
        page = open_page(link)
        press_keys(page, "r")
        expect_text(page, "#box-title", "crack 0.60")
        press_keys(page, "b")
        expect_text(page, "#box-title", "crack 0.90")


def test_shortcuts_work_on_non_latin_layouts(open_page):
    with serve_directory(create_flight_results()) as link:
        page = open_page(link)
        # Russian V, AZERTY 3, Greek R, and Dvorak S, which is not at the position of KeyS.
        for key, code in [("\u043c", "KeyV"), ('"', "Digit3"), ("\u03c1", "KeyR"), ("s", "Semicolon")]:
            page.dispatch_event("body", "keydown", {"key": key, "code": code})
            wait_until_idle(page)
        expect_text(page, "#box-title", "crack 0.60")
    (box,) = read_box_decisions("flight/b.jpg")
    assert (box.severity, box.class_name, box.status) == ("low", "rust", "rejected")


def test_small_tablet_shows_every_decision_control(open_page):
    with serve_directory(create_repeated_defect_results("rejected")) as link:
        page = open_page(link, viewport={"width": 600, "height": 960}, has_touch=True)
        for selector in ("#accept", "#classes", "#severities", "#note", "#defect", "#check"):
            expect(page.locator(selector)).to_be_in_viewport(ratio=0.99)


def test_phone_keeps_room_for_image(open_page):
    with serve_directory(create_flight_results()) as link:
        page = open_page(link, viewport={"width": 390, "height": 700}, has_touch=True)
        expect(page.locator("#accept")).to_be_in_viewport(ratio=0.99)
        assert page.locator("#viewer").bounding_box()["height"] > 250


def test_drawn_box_gets_defect_id_from_updated_report(open_page):
    with serve_directory(create_flight_results()) as link:
        page = open_page(link)
        press_keys(page, ["d", "Enter"])
        expect(page.locator("#defect")).to_be_hidden()
        page.click("#open-dialog")
        page.click("text=Update the report")
        expect_text(page, "#file-message", "Updated")
        (row,) = (row for row in read_rows("found/findings.csv") if not row["score"])
        expect_text(page, "#defect-title", f"Defect {row['defect_id']},")
