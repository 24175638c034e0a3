"""The earlier polygon and the area plot, on the page and in a printed work order."""

import pytest
from playwright.sync_api import expect

from tests.inspection.area.support import create_stain, create_view, write_mask_survey, write_scale_file
from tests.inspection.register.support import run_report
from tests.reports.support import extract_text, print_pdf


def test_detail_and_work_order_show_growth(open_report):
    write_mask_survey(1, [([create_stain(factor)], create_view()) for factor in (1, 1, 1.1)])
    run_report(1, scale=write_scale_file())
    write_mask_survey(2, [([create_stain(2.2)], create_view(1.2, 10))])
    (row,) = run_report(2)
    page = open_report("report-2", f"finding={row['defect_id']}", is_alone=True)
    earlier, latest = (page.locator(f"#detail .{name}-polygon").bounding_box() for name in ("earlier", "latest"))
    assert (latest["width"] / earlier["width"]) ** 2 == pytest.approx(2, rel=0.15)
    samples = page.locator("#detail .area-plot .sample")
    expect(samples).to_have_count(4)
    first, last = samples.first.bounding_box(), samples.last.bounding_box()
    assert (last["x"] > first["x"], last["y"] < first["y"]) == (True, True)
    expect(page.locator("#detail dl")).to_contain_text(f"{float(row['area_m2']):.2f} m² (")

    text = extract_text(*print_pdf(open_report("report-2", "orders=all", is_alone=True)))
    for expected in ("Dashed: 2026-01-01 02:00", "95% intervals that omit", "2026-02-01 00:00", "scale: marked"):
        assert expected in text
