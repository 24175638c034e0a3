"""The report's map, with 300 towers, by keyboard, mouse and touch."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import expect

import sa_yolo
from benchmarks.findings.synthetic_flight import write_detections
from tests.reports.support import expect_match_count

# Whether each finding's marker is in the map and is the topmost element at its centre.
LIST_MARKER_VISIBILITY = """() => [...document.querySelectorAll("#map .finding")].map((marker) => {
    const {x, y, width, height} = marker.getBoundingClientRect();
    return Boolean(document.elementFromPoint(x + width / 2, y + height / 2)?.closest("#map .finding"));
})"""


def get_marker_position(page):
    return np.array(page.evaluate("(({x, y}) => [x, y])(document.querySelector('.finding').getBoundingClientRect())"))


def test_asset_markers_never_cover_findings(page):
    assert page.evaluate(LIST_MARKER_VISIBILITY) == [True] * 5
    assert page.locator("#map [data-symbol=asset]").count() > 30


@pytest.mark.parametrize("control", ["button", "keyboard"])
def test_zoom_keeps_a_finding_in_view(page, control):
    initial_scale = page.inner_text(".leaflet-control-scale")
    for _ in range(10):
        if control == "button":
            page.click("#map-in")
        else:
            page.press("#map", "Equal")
        assert any(page.evaluate(LIST_MARKER_VISIBILITY))
    assert initial_scale.endswith(" km")
    expect(page.locator(".leaflet-control-scale")).to_have_text(re.compile(r"^\d\d m"))
    page.click("#map-all")
    expect(page.locator(".leaflet-control-scale")).to_have_text(initial_scale)


def test_arrow_keys_pan_map(open_report, line_report):
    page = open_report(line_report, "asset=Tower+17")
    x, y = get_marker_position(page)
    for key, axis, expected in (("ArrowLeft", "x", x + 80), ("ArrowDown", "y", y - 80)):
        page.press("#map", key)
        expect(page.locator(".leaflet-pan-anim")).to_have_count(0)
        assert get_marker_position(page)["xy".index(axis)] == pytest.approx(expected, abs=1)


@pytest.mark.usefixtures("chromium_only")
def test_touch_pans_map_vertically(open_report, line_report):
    page = open_report(line_report, "asset=Tower+17", has_touch=True)
    start = get_marker_position(page)
    session = page.context.new_cdp_session(page)
    for step in range(6):
        point = {"x": start[0] - 100, "y": start[1] - 20 * step}
        session.send(
            "Input.dispatchTouchEvent", {"type": "touchMove" if step else "touchStart", "touchPoints": [point]}
        )
    page.wait_for_function("(y) => document.querySelector('.finding').getBoundingClientRect().y < y", arg=start[1] - 70)
    assert page.evaluate("scrollY") == 0


def test_marker_lists_overlapping_findings(open_report, line_report):
    page = open_report(line_report, "asset=Tower+17")
    page.click("#map .finding")
    expect(page.locator(".leaflet-popup-content a")).to_have_count(10)
    link = page.locator(".leaflet-popup-content a").first
    title = link.inner_text()
    link.click()
    expect(page.locator("#detail-title")).to_have_text(title)


def test_asset_marker_keeps_other_filters(open_report, line_report):
    page = open_report(line_report, "class=crack")
    page.locator("#map [title$='not photographed'] path").nth(20).click()
    expect_match_count(page, 0)
    assert (page.input_value("[name=class]"), page.input_value("[name=asset]")[:5]) == ("crack", "Tower")


def test_polygon_with_hole_spans_antimeridian(open_report):
    def build_ring(radius):
        offsets = [(-1, -1), (1, -1), (1, 1), (-1, 1), (-1, -1)]
        return [[(radius * east + 360) % 360 - 180, radius * north] for east, north in offsets]

    geometry = {"type": "Polygon", "coordinates": [build_ring(0.002), build_ring(0.001)]}
    features = [{"type": "Feature", "properties": {"name": "Yard"}, "geometry": geometry}]
    Path("assets.geojson").write_text(json.dumps({"type": "FeatureCollection", "features": features}))
    write_detections(Path(), [{"path": "a.jpg", "width": 9, "height": 9, "boxes": []}])
    polygon = open_report(sa_yolo.report(".", "out", assets="assets.geojson")[0]).locator("#map path[data-state]")
    bounds = polygon.bounding_box()
    assert polygon.get_attribute("d").count("M") == 2
    assert bounds["width"] == pytest.approx(bounds["height"], abs=3)
    assert bounds["width"] > 200
