"""The cameras in the report and in the review page, in a browser, while the watcher runs."""

import pytest
from playwright.sync_api import expect

from sa_yolo.monitor.sources.captures import Unreachable
from sa_yolo.reports.builder import read_defects
from tests.monitor.site import OTHER_STAIN, STAIN, Site
from tests.reports.conftest import open_report  # noqa: F401
from tests.review.support import serve_directory
from tests.support import run_cli

MARKUP = "<img src=x onerror=alert(1)>"


def test_report_shows_camera_state_and_image(open_report):  # noqa: F811
    with Site("out") as site:
        site.show(4, STAIN)
        site.send(Unreachable("yard", MARKUP, is_final=True))
        run_cli("report", "out", "--out=report")
    panel = open_report("report", is_alone=True).locator("#cameras")
    for text in ("Cameras: 1 of 1 unusable", "yard", "Unreachable", MARKUP):
        expect(panel).to_contain_text(text)
    expect(panel.locator("img")).to_have_js_property("naturalWidth", 320)


@pytest.mark.parametrize("stains", [(), (STAIN,)], ids=["no defect", "one defect"])
def test_review_follows_camera_state(browser, stains):
    errors = []
    with Site("out") as site:
        site.show(4, *stains)
        with serve_directory("out") as link, browser.new_page() as page:
            page.on("pageerror", lambda error: errors.append(error))
            page.clock.install()
            page.goto(link)
            if stains:
                page.click("#open-cameras")
            expect(page.locator("#camera-cards img")).to_be_visible()
            expect(page.locator("#camera-cards")).to_contain_text("Working")
            site.show(3, *stains, distort=lambda pixels: pixels * 0)
            page.clock.fast_forward(10_000)
            expect(page.locator("#camera-cards")).to_contain_text("Black image")
            page.click("#close-cameras")
            expect(page.locator("#open-cameras")).to_have_text("Cameras: 1 of 1 unusable")
            expect(page.locator("#message.error")).to_have_count(0)
    assert errors == []


@pytest.mark.parametrize("stains", [(), (STAIN,)], ids=["no defect", "one defect"])
def test_review_lists_defect_confirmed_after_start(browser, stains):
    with Site("out") as site:
        site.show(4, *stains)
        with serve_directory("out") as link, browser.new_page() as page:
            page.clock.install()
            page.goto(link)
            if stains:
                expect(page.locator("aside")).to_contain_text(f"Defect {site.events[0].defect_id}")
                page.click("#accept")
                expect(page.locator("#progress")).to_have_text("of 1, with 0 left")
            else:
                page.click("#close-cameras")
            assert site.show(3, *stains, OTHER_STAIN) == ["defect.new"]
            page.clock.fast_forward(10_000)
            expect(page.locator("#progress")).to_have_text(f"of {len(stains) + 1}, with 1 left")
            page.click("#skip")
            expect(page.locator("aside")).to_contain_text(f"Defect {site.events[-1].defect_id}")
            page.click("#reject")
            expect(page.locator("#progress")).to_contain_text("with 0 left")
        _, findings = read_defects(site.directory)
    assert {item.defect_id: item.review.status for item in findings}[site.events[-1].defect_id] == "rejected"
