"""The printed list and work orders, read back from real PDF files."""

import re
from pathlib import Path

from playwright.sync_api import expect

from tests.reports.support import FINDING_COUNT, MARKUP, expect_match_count, extract_text, print_pdf


def test_pdf_contains_every_finding_with_its_crop(open_report, line_report):
    page = open_report(line_report, "page=1", is_alone=True)
    pdf_pages = print_pdf(page)
    text = extract_text(*pdf_pages)
    assert "1 to 150 of 150" in text
    assert "not photographed Tower 1; Tower 2; Tower 4;" in text
    assert sorted(map(int, re.findall(r"No\. (\d+), score", text))) == list(range(1, FINDING_COUNT + 1))
    assert sum(len(pdf_page.images) for pdf_page in pdf_pages) >= FINDING_COUNT
    expect(page.locator(".card")).to_have_count(50)


def test_pdf_states_its_filter(open_report, line_report):
    page = open_report(line_report, "class=crack&directory=monday")
    expect_match_count(page, 3)
    text = extract_text(*print_pdf(page))
    assert "Filter: directory monday; class crack" in text
    assert len(re.findall(r"No\. \d+, score", text)) == 3


def test_work_order_has_own_document_title(page):
    page.click("#assets tr:has-text('Tower 170') >> text=Work order")
    expect(page).to_have_title("Work order: Tower 170")
    assert (page.locator(".work-item").count(), page.locator(".work-item img, .work-item image").count()) == (120, 240)
    page.evaluate("location.hash = 'orders=one&asset=Tower+17'")
    expect(page).to_have_title("Work order: Tower 17")
    pdf_pages = print_pdf(page)
    assert 2 <= len(pdf_pages) <= 4
    assert extract_text(*pdf_pages).count("Name and date") == 10
    page.click("text=Back to the report")
    expect(page).to_have_title("Inspection findings")


def test_each_printed_page_belongs_to_one_work_order(open_report, line_report, browser):
    page = open_report(line_report, "orders=all")
    expect(page).to_have_title("All work orders")
    texts = [extract_text(pdf_page) for pdf_page in print_pdf(page)]
    assert sum(text.count("Name and date") for text in texts) == FINDING_COUNT
    for text in texts:
        (name,) = set(re.findall(rf"Tower \d+|{re.escape(MARKUP)}", text))
        if browser.browser_type.name == "chromium":  # Firefox has no page margin boxes
            assert f"Work order: {name}" in text


def test_parts_of_work_orders_contain_each_defect_once(open_report, line_report):
    html = (line_report / "report.html").read_text("utf-8")
    Path("report.html").write_text(html.replace("WORK_ITEMS_PER_PART = 1000", "WORK_ITEMS_PER_PART = 100"), "utf-8")
    page = open_report(".", "orders=all")
    titles = page.locator(".work-item h3").all_inner_texts()
    page.click("#next-part")
    expect(page).to_have_title("All work orders, part 2 of 2")
    titles += page.locator(".work-item h3").all_inner_texts()
    assert len(titles) == len(set(titles)) == FINDING_COUNT
