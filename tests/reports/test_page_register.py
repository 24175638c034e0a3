"""The defect register on the report page and in work orders, after three synthetic surveys."""

import re
import shutil
from contextlib import chdir
from pathlib import Path

import pytest
from playwright.sync_api import expect

import sa_yolo
from tests.inspection.register.support import (
    BOX,
    LARGE_BOX,
    add_decision,
    draw_scene,
    geotag_image,
    read_findings,
    run_report,
    write_results,
)
from tests.reports.support import expect_match_count, extract_text, print_pdf

# For each scene, its box in each survey. None means not photographed, and () means not detected.
BOXES = {
    "grown": (BOX, BOX, LARGE_BOX),
    "undetected": (BOX, (), ()),
    "unvisited": (BOX, None, None),
    "repaired": (None, None, BOX),
    "disputed": (None, None, BOX),
    "reopened": (BOX, None, BOX),
}
LATITUDES = {name: 46.5 + 0.005 * index for index, name in enumerate(BOXES)}


def write_site_survey(index):
    images = {}
    for scene, (name, boxes) in enumerate(BOXES.items()):
        box = boxes[index - 1]
        for view in range(0 if box is None else 1 + (name == "disputed")):
            pixels = draw_scene(scene, 2 * index + view, box or (0, 0, 0, 0))
            images[f"flight-{index}/{name}/{view}.jpg"] = (pixels, [("oil", box)] if box else [])
    write_results(f"found-{index}", images)
    for path in images:
        geotag_image(path, LATITUDES[Path(path).parent.name])


def index_rows_by_asset(rows):
    return {row["asset"]: row for row in rows}


@pytest.fixture(scope="module")
def site_report(tmp_path_factory):
    """The directory of the third report. The earlier surveys' images, results and reports are deleted."""
    directory = tmp_path_factory.mktemp("register")
    with chdir(directory):
        Path("assets.csv").write_text("name,lat,lon\n" + "".join(f"{name},{y},7.25\n" for name, y in LATITUDES.items()))
        for index in (1, 2, 3):
            write_site_survey(index)
        add_decision("found-1", "flight-1/unvisited/0.jpg", "accepted", severity="high")
        add_decision("found-3", "flight-3/disputed/0.jpg", "accepted")
        add_decision("found-3", "flight-3/disputed/1.jpg", "rejected")
        sa_yolo.report("found-3", "found-3")  # its defect ids become former ids
        for index, repaired_name in ((1, "reopened"), (2, None), (3, "repaired")):
            rows = index_rows_by_asset(run_report(index, assets="assets.csv"))
            if repaired_name:
                sa_yolo.update_defects(f"report-{index}", rows[repaired_name]["defect_id"], "repaired", reviewer="crew")
        for path in list(Path().glob("*-[12]")):
            shutil.rmtree(path)
    return directory / "report-3"


@pytest.fixture
def rows(site_report):
    return index_rows_by_asset(read_findings(site_report))


def test_cards_show_open_defects_by_priority(open_report, site_report, rows):
    page = open_report(site_report)
    open_rows = sorted((row for row in rows.values() if row["priority"]), key=lambda row: int(row["priority"]))
    expect(page.locator(".card h3")).to_have_text([f"{row['defect_id']}: oil" for row in open_rows])
    expect(page.locator(".card .priority")).to_contain_text([row["priority_reason"] for row in open_rows])
    expect(page.locator(".card .conflict")).to_contain_text([rows["disputed"]["conflict"]])
    expect(page.locator(".card .tag", has_text="reopened")).to_have_count(1)
    expect(page.locator("#totals")).to_contain_text(re.compile("^3 defects.*2 earlier defects still open.*1 repaired"))
    expect(page.locator("#assets tr", has_text="undetected")).to_contain_text("1 earlier defect")
    for symbol in ("not-seen-again", "not-photographed"):
        expect(page.locator(f"#map [data-symbol={symbol}], #legend [data-symbol={symbol}]")).to_have_count(2)


def test_every_id_resolves_in_url_and_search(open_report, site_report, rows):
    page = open_report(site_report)
    page.locator(".crop").first.click()
    expect(page).to_have_url(re.compile(f"finding={rows['unvisited']['defect_id']}$"))
    page.click("#close")
    expect(page.locator("#detail")).to_be_hidden()
    grown, repaired = rows["grown"], rows["repaired"]
    for row, identifier in (
        (grown, grown["merged_ids"].split()[-1]),
        (repaired, repaired["defect_id"].lower()),
        (grown, grown["id"]),
    ):
        page.evaluate("(id) => location.hash = `search=${id}&finding=${id}`", identifier)
        expect(page.locator("#detail-title")).to_have_text(f"{row['defect_id']}: oil")
        expect(page.locator(".card h3").first).to_have_text(f"{row['defect_id']}: oil")
    page.evaluate("location.hash = 'finding=0000-0000'")
    expect(page.locator("#unknown-finding")).to_contain_text("0000-0000")
    expect_match_count(page, 5)


def test_detail_shows_earlier_image_new_view_and_history(open_report, site_report, rows):
    page = open_report(site_report, f"finding={rows['undetected']['defect_id']}", is_alone=True)
    expect(page.locator("#detail figcaption")).to_have_text(["Earlier survey", "This survey: not detected"])
    expect(page.locator("#original")).to_contain_text("flight-1/undetected/0.jpg")
    page.click("#detail >> text=This survey: 0.jpg")
    expect(page.locator("#original")).to_contain_text("flight-3/undetected/0.jpg")
    expect(page.locator("#original a")).to_have_text("Open the report's copy")

    page.evaluate("(id) => location.hash = `finding=${id}`", rows["grown"]["defect_id"])
    expect(page.locator("#detail dl")).to_contain_text("area \N{MULTIPLICATION SIGN}3")
    images = page.locator("#detail .history img")
    for image in (images.first, images.last):
        expect(image).to_have_js_property("naturalWidth", 192)
    assert images.first.get_attribute("src") != images.last.get_attribute("src")


def test_work_orders_print_open_and_carried_defects(open_report, site_report, rows):
    text = extract_text(*print_pdf(open_report(site_report, "orders=all", is_alone=True)))
    printed_ids = re.findall(r"(\w{4}-\w{4}): oil", text)
    assert printed_ids == [row["defect_id"] for row in rows.values() if row["status"] != "repaired"]
    assert len(printed_ids) == 5
    for expected in ("Reviewers disagree", "This survey: not detected", "DEFECT_ID --repaired", "high severity"):
        assert expected in text
    assert "Image not included" not in text
