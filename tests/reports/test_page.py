"""The report page's summary, filters, search and detail dialog, in a real browser."""

import re
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import expect

import sa_yolo
from benchmarks.findings.synthetic_flight import ORIGIN, generate_texture, save_drone_image, write_detections
from sa_yolo.core.geodesy import apply_offset
from tests.inspection.support import read_rows, save_image_entry
from tests.reports.support import FINDING_COUNT, MARKUP, expect_count, expect_match_count
from tests.support import BLANK, draw_stain_scene, run_cli, write_video


def enter_minimum_score(page, text):
    page.press("[name=least]", "ControlOrMeta+a")  # in Firefox, `fill` appends to a number field
    page.keyboard.type(text)


def write_assets(locations):
    lines = [f"T{index},{latitude},{longitude}" for index, (latitude, longitude) in enumerate(locations)]
    Path("assets.csv").write_text("\n".join(["name,lat,lon", *lines]))


def test_summary_shows_user_text_literally(page):
    assert re.match("These (photos|images) are unlike", page.inner_text("#warnings"))
    assert page.inner_text("#totals").startswith("150 defects in 6 images, 1 video.")
    assert "294 assets not photographed" in page.inner_text("#totals")
    results = dict(row.split("\t")[:2] for row in page.locator("#assets tbody tr").all_inner_texts())
    assert (results["Tower 17"], results["Tower 18"], results["Tower 19"]) == (
        "9 flashover, 1 crack",
        "nothing found",
        "not photographed",
    )
    assert MARKUP in results[MARKUP]
    assert re.search("clean.mp4.*nothing found", page.inner_text("#videos"))


def test_history_restores_filters(page):
    page.fill("[name=search]", "tower 17")
    page.locator("[name=least]").press_sequentially("0.8")
    expect_match_count(page, 1)
    page.evaluate("history.back()")
    expect_match_count(page, 10)
    assert (page.input_value("[name=least]"), page.input_value("[name=search]")) == ("", "tower 17")
    page.reload()
    expect_match_count(page, 10)
    page.evaluate("history.back()")
    page.click("#next")
    expect_count(page, "101 to 150 of 150")

    page.evaluate("scrollTo(0, 1e6)")
    page.select_option("[name=class]", "flashover")
    expect_match_count(page, 137)
    assert 0 < page.locator(".card").first.bounding_box()["y"] < 300


def test_minimum_score_compares_displayed_score(open_report, line_report):
    page = open_report(line_report, "asset=Tower+17&order=score")
    for minimum, count, lowest in (("0.4986", 10, "0.4986"), ("0.5", 9, "0.50"), ("0.8462", 1, "0.8462")):
        enter_minimum_score(page, minimum)
        expect_match_count(page, count)
        expect(page.locator(".card").last).to_contain_text(f"score {lowest},")
    enter_minimum_score(page, "0.85")
    expect_match_count(page, 0)


def test_search_matches_card_words_in_any_order(page):
    expected_counts = {
        "tower 17": 10,  # neither Tower 170, nor No. 17 on another tower
        "TOWER_017": 10,
        "tower 18": 0,
        "crack tower 17": 1,
        "tower 17 crack": 1,
        "tuesday crack": 9,
        "unchecked crack": 12,
        "name_1040.jpg": 5,
        "flashover 0.498": 1,
        "crack flashover": 0,
        "</script>": 10,
    }
    for query, count in expected_counts.items():
        page.fill("[name=search]", query)
        expect_match_count(page, count)


def test_search_finds_finding_number(page):
    for query, number, count in (("123", 123, 1), ("No. 17", 17, 1), ("#2", 2, 1), ("17", 17, 11)):
        page.fill("[name=search]", query)
        expect(page.locator(".card").first).to_have_attribute("data-id", str(number))
        expect_match_count(page, count)


def test_asset_link_keeps_other_filters(page):
    page.select_option("[name=class]", "crack")
    page.fill("[name=least]", "0.55")
    page.get_by_role("link", name="Tower 170", exact=True).click()
    expect_match_count(page, 8)
    page.click("#assets tr:has-text('Tower 170') >> text=Work order")
    page.click("text=Back to the report")
    expect(page.locator("[name=class]")).to_be_visible()
    assert [page.input_value(f"[name={name}]") for name in ("asset", "class", "least")] == [
        "Tower 170",
        "crack",
        "0.55",
    ]


def test_directory_filter_separates_images_of_one_stop(open_report):
    random = np.random.default_rng(0)
    paths = ["north/a.jpg", "south/a.jpg", "south/b.jpg"]
    entries = [
        save_image_entry(path, generate_texture(96, 64, random), [("crack", 9, 9, 30, 30)], ORIGIN) for path in paths
    ]
    write_detections(Path(), entries)
    page = open_report(sa_yolo.report(".", "out")[0])
    expect(page.locator(".asset-link")).to_have_text(re.compile("Stop 1 .*south.*north"))
    for directory, count in (("north", 1), ("south", 2)):
        page.select_option("[name=directory]", directory)
        expect(page.locator(".card .source")).to_have_text([re.compile(f"^{directory}/")] * count)


def test_image_counts_identify_shared_images(open_report):
    random = np.random.default_rng(0)
    locations = [apply_offset(ORIGIN, np.array([east, 0.0])) for east in (0, 20, 500)]
    for index in (0, 2):
        save_drone_image(generate_texture(96, 64, random), Path(f"{index}.jpg"), locations[index], 0)
    write_detections(Path(), [{"path": f"{index}.jpg", "width": 96, "height": 64, "boxes": []} for index in (0, 2)])
    write_assets(locations)
    page = open_report(sa_yolo.report(".", "out", assets="assets.csv")[0])
    expect(page.locator("#assets td:nth-child(3)")).to_have_text(["1 image (1 shared)"] * 2 + ["1 image"])
    expect(page.locator("#shared-images")).to_contain_text("2 images in all")


def test_finding_between_assets_is_listed_for_each_candidate(open_report):
    pixels = generate_texture(96, 64, np.random.default_rng(0))
    write_detections(Path(), [save_image_entry("a.jpg", pixels, [("crack", 9, 9, 30, 30)], ORIGIN)])
    write_assets([apply_offset(ORIGIN, np.array([east, 0.0])) for east in (-2, 2, 500)])
    page = open_report(sa_yolo.report(".", "out", assets="assets.csv")[0], "asset=T1")
    expect(page.locator(".card .asset")).to_have_text(["T0 or T1"])
    page.click("#assets tr:has-text('possible defects') >> text=Work order")
    expect(page.locator(".work-item h3")).to_contain_text(["T0 or T1"])
    expect(page.locator(".work-order > dl")).to_contain_text("1 defect that may be at a neighbouring asset")


def test_first_finding_is_few_tab_presses_away(page):
    def get_focused_text():
        return page.evaluate("document.activeElement.textContent")

    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(page.locator(".crop").first).to_be_focused()
    page.focus("#skip")
    for _ in range(20):
        page.keyboard.press("Tab")
        if page.locator(".crop:focus").count():
            break
    expect(page.locator(".crop").first).to_be_focused()

    page.locator(".asset-link").first.focus()
    for key, text in (("ArrowDown", "Tower 17"), ("ArrowRight", "Work order"), ("Home", "Tower 3")):
        page.keyboard.press(key)
        assert get_focused_text() == text


def test_detail_dialog_opens_by_keyboard_in_narrow_viewport(open_report, line_report):
    page = open_report(line_report, is_alone=True, viewport={"width": 390, "height": 800})
    expect_match_count(page, FINDING_COUNT)
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    page.locator(".crop").first.focus()
    page.keyboard.press("Enter")
    page.wait_for_selector("#viewer .viewer-box.selected")
    read_centre_alpha = (
        "(canvas) => canvas.getContext('2d').getImageData(canvas.width / 2, canvas.height / 2, 1, 1).data[3]"
    )
    assert page.locator("#viewer canvas").first.evaluate(read_centre_alpha) == 255
    assert page.locator("#detail").evaluate("(dialog) => dialog.scrollWidth") <= 390
    page.keyboard.press("Escape")
    expect(page.locator(".crop").first).to_be_focused()


@pytest.mark.parametrize(
    ("is_alone", "label"), [(False, "Open the image at full size"), (True, "Open the report's copy")]
)
def test_image_link_opens_an_image(open_report, line_report, is_alone, label):
    page = open_report(line_report, "finding=1", is_alone)
    link = page.locator("#original a")
    expect(link).to_have_text(label)
    with page.context.expect_page() as popup:
        link.click()
    expect(popup.value.locator("img")).to_have_js_property("naturalWidth", 320)


def test_video_finding_shows_time_range(open_report, exports):
    pixels, box = draw_stain_scene()
    padded = np.pad(pixels, ((0, 0), (30, 30), (0, 0)), "edge")
    write_video(
        "a.mp4",
        [np.where(step >= 2 and not 8 <= step < 11, padded[:, 3 * step :][:, :256], BLANK) for step in range(20)],
    )
    run_cli("predict", exports["onnx"], "a.mp4", "--out=out", "--no-pictures")
    rows = read_rows("out/findings.csv")
    stain_x = (box[0] + box[2]) / 2 + 30
    (row,) = (row for row in rows if float(row["x1"]) < stain_x - 3 * int(row["frame"]) < float(row["x2"]))
    assert (row["first_seconds"], row["last_seconds"], row["frames_seen"]) == ("0.2", "1.9", "15")
    page = open_report("out")
    assert "a.mp4, 0:00.2 to 0:01.9" in page.inner_text(f".card[data-id='{row['id']}']")
