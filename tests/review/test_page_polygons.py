"""The Segment and Polygon tools, in a browser."""

from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import expect

from sa_yolo.core.polygons import compute_polygon_area
from sa_yolo.inspection.area.marks import read_scale_file
from tests.review.page_support import (
    add_classes,
    drag_mouse,
    expect_text,
    press_keys,
    read_box_decisions,
    wait_until_idle,
)
from tests.review.support import FRAME, create_polygon_results, serve_directory
from tests.segmentation.support import DISC_AREA, RING_AREA, FakeLoader, write_stain_image

READY_HINT = "Click an object"


def to_screen(page, x, y):
    """Convert a point of the 320x240 image, while all of it is shown."""
    bounds = page.locator("#viewer").bounding_box()
    scale = min((bounds["width"] - 28) / 320, (bounds["height"] - 28) / 240)
    return bounds["x"] + bounds["width"] / 2 + (x - 160) * scale, bounds["y"] + bounds["height"] / 2 + (y - 120) * scale


def click_points(page, *points):
    for point in points:
        page.mouse.click(*to_screen(page, *point))


def read_saved_boxes(page, source="flight/a.png", directory="found"):
    wait_until_idle(page)
    return [box for box in read_box_decisions(source, directory) if box.status != "rejected"]


def read_areas(page, *location):
    return [compute_polygon_area(box.parse_polygons() or []) for box in read_saved_boxes(page, *location)]


def test_polygon_follows_box_and_vertices_are_editable(open_page):
    with serve_directory(create_polygon_results()) as link:
        page = open_page(link)
        press_keys(page, "0")
        is_filled = "(path, [x, y]) => path.isPointInFill(new DOMPoint(x, y))"
        path = page.locator(".viewer-polygons path")
        assert [path.evaluate(is_filled, point) for point in ([60, 80], [90, 110])] == [True, False]
        drag_mouse(page, to_screen(page, 60, 80), to_screen(page, 90, 80))
        assert read_saved_boxes(page)[0].polygons[1][0] == pytest.approx([110, 100], abs=1)
        press_keys(page, "up0")
        assert read_saved_boxes(page)[0].polygons == FRAME

        drag_mouse(page, to_screen(page, 140, 160), to_screen(page, 180, 160))  # a vertex
        drag_mouse(page, to_screen(page, 90, 60), to_screen(page, 90, 20))  # an edge
        (box,) = read_saved_boxes(page)
        assert (box.xyxy, box.polygons_made_by) == (pytest.approx((40, 20, 180, 160), abs=1), "person")
        assert read_areas(page) == [pytest.approx(9600 + 2000 + 2000, 0.02)]
        click_points(page, (80, 100))
        press_keys(page, ["Delete", "Delete"])  # the second leaves too few vertices for the hole
        assert [len(ring) for ring in read_saved_boxes(page)[0].polygons] == [5]
        press_keys(page, "uuuu")
        (box,) = read_saved_boxes(page)
        assert (box.polygons, box.polygons_made_by, box.made_by) == (FRAME, "model", "model")


def test_polygon_is_drawn_by_touch_without_extra(open_page, monkeypatch):
    monkeypatch.setattr("sa_yolo.segmentation.segmenter.find_spec", lambda _: None)
    write_stain_image("images/a.png")
    location = ("a.png", "runs/review-images")
    with serve_directory(Path("images")) as link:
        page = open_page(link, has_touch=True, viewport={"width": 820, "height": 1100})
        add_classes(page, "oil")
        page.tap("#segment")
        expect_text(page, "#message", "needs the `segment` extra")
        for point in [*FRAME[0][:2], (250, 200), "#undo", *FRAME[0][2:], FRAME[0][0], *FRAME[1], "#close-ring"]:
            page.tap(point) if isinstance(point, str) else page.touchscreen.tap(*to_screen(page, *point))
        assert read_areas(page, *location) == [pytest.approx(9600, 0.02)]
        page.touchscreen.tap(*to_screen(page, 140, 160))
        page.tap("#delete-vertex")
        assert [len(ring) for ring in read_saved_boxes(page, *location)[0].polygons] == [3, 4]
        page.tap("#remove-polygon")
        assert read_areas(page, *location) == [0]


def test_clicks_segment_refine_and_undo(open_page):
    loader = FakeLoader(is_downloaded=False)
    with serve_directory(create_polygon_results(), segmenter_loader=loader) as link:
        page = open_page(link)
        page.click("text=All images")
        press_keys(page, "sg")
        expect_text(page, "#tool-hint", "not on this computer")
        assert loader.load_count == 0
        page.click("#download-model")

        def expect_areas(*expected):
            expect_text(page, "#tool-hint", READY_HINT)
            assert read_areas(page, "flight/b.png") == pytest.approx(list(expected), 0.05)

        click_points(page, (55, 110))
        expect_areas(RING_AREA)
        click_points(page, (210, 60))
        expect_areas(RING_AREA + DISC_AREA)
        press_keys(page, "x")
        click_points(page, (125, 110))
        expect_areas(DISC_AREA)
        expect(page.locator("#tool-overlay .excluded")).not_to_have_attribute("d", "")
        press_keys(page, "uu")
        expect_areas(RING_AREA)
        expect(page.locator("#tool-overlay .excluded")).to_have_attribute("d", "")
        drag_mouse(page, to_screen(page, 185, 20), to_screen(page, 280, 100))
        expect_areas(RING_AREA, DISC_AREA)
        boxes = read_saved_boxes(page, "flight/b.png")
        assert (boxes[1].xyxy, boxes[1].polygons_made_by) == (pytest.approx((200, 30, 260, 90), abs=2), "model")


def test_page_stays_usable_while_embedding_is_pending(open_page):
    loader = FakeLoader()
    loader.segmenter.may_encode.clear()
    with serve_directory(create_polygon_results(), segmenter_loader=loader) as link:
        page = open_page(link)
        page.click("text=All images")
        wait_until_idle(page)
        assert loader.load_count == 0
        press_keys(page, "g")
        expect_text(page, "#tool-hint", "Analysing the image")
        click_points(page, (55, 110))
        press_keys(page, "vs")
        expect_text(page, "#image-title", "b.png")
        loader.segmenter.may_encode.set()
        expect_text(page, "#message", "A click was not applied")
        assert [(box.severity, box.polygons) for box in read_saved_boxes(page)] == [("low", FRAME)]
        assert read_saved_boxes(page, "flight/b.png") == []


def test_scale_tool_saves_four_corners(open_page):
    with serve_directory(create_polygon_results()) as link:
        page = open_page(link)
        page.click("#scale")
        press_keys(page, "0")
        click_points(page, (20, 20), (220, 20), (120, 21), (20, 220))
        page.fill("#first-side", "2")
        page.fill("#second-side", "1.5")
        page.click("#save-scale")
        expect_text(page, "#message", "lie on one line")
        drag_mouse(page, to_screen(page, 120, 21), to_screen(page, 220, 220))
        page.click("#save-scale")
        expect_text(page, "#message", "Saved.")
    (marks,) = read_scale_file(Path("found/scale.yaml"))
    assert marks.image.samefile("flight/a.png")
    assert marks.points_m[2] == [2, 1.5]
    np.testing.assert_allclose(marks.points, [(20, 20), (220, 20), (220, 220), (20, 220)], atol=1)
