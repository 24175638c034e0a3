"""Constants and assertions for the tests of the report page."""

import io
import unicodedata

from playwright.sync_api import expect
from pypdf import PdfReader

MARKUP = '</script><img src=x onerror="throw 1"><!--"}'
FINDING_COUNT = 150
TOWER_COUNT = 300


def expect_count(page, text):
    expect(page.locator("#count")).to_have_text(text)


def expect_match_count(page, count):
    expect_count(page, f"1 to {min(count, 100)} of {count}" if count else "No finding matches")


def print_pdf(page):
    """Print `page`, and return the pages of the PDF."""
    # Playwright passes inches to Firefox, which reads them as centimetres.
    unit = "in" if page.context.browser.browser_type.name == "firefox" else "cm"
    return PdfReader(io.BytesIO(page.pdf(width=f"21{unit}", height=f"29.7{unit}"))).pages


def extract_text(*pdf_pages):
    """Return the text of `pdf_pages` on one line, with its ligatures decomposed."""
    text = " ".join(pdf_page.extract_text() for pdf_page in pdf_pages)
    return " ".join(unicodedata.normalize("NFKC", text).split())
