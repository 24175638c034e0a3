"""Input and assertions for the browser tests of the review page."""

from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import expect

from sa_yolo.storage.review_records import ImageKey
from sa_yolo.storage.review_store import read_decisions

_HOLD_WRITES = """() => {
  const sendRequest = window.fetch;
  const released = new Promise((resolve) => (window.releaseWrites = resolve));
  window.fetch = async (url, options) => (options?.method === "POST" && (await released), sendRequest(url, options));
}"""
_DISCONNECT = """() => {
  const sendRequest = window.fetch;
  window.reconnect = () => (window.fetch = sendRequest);
  window.fetch = () => Promise.reject(new TypeError("Failed to fetch"));
}"""


def expect_text(page, selector, text):
    expect(page.locator(selector)).to_contain_text(text)


def wait_until_idle(page):
    page.wait_for_selector("aside[aria-busy=false]")


def press_keys(page, keys):
    """Press each key after the page has handled the previous one."""
    for key in keys:
        page.keyboard.press(key)
        wait_until_idle(page)


@contextmanager
def hold_writes(page):
    """Delay the page's writes until the block ends, as a slow server would."""
    page.evaluate(_HOLD_WRITES)
    yield
    page.evaluate("releaseWrites()")
    wait_until_idle(page)


@contextmanager
def disconnect_page(page):
    """Fail the page's requests until the block ends."""
    page.evaluate(_DISCONNECT)
    yield
    page.evaluate("() => { reconnect(); }")


def read_box_decisions(source, directory="found"):
    review = read_decisions(Path(directory)).get(ImageKey(source))
    return list(review.boxes.values()) if review else []


def read_statuses(source):
    return [box.status for box in read_box_decisions(source)]


def get_selected_bounds(page):
    return page.locator(".viewer-box.selected").bounding_box()


def drag_mouse(page, start, end):
    page.mouse.move(*start)
    page.mouse.down()
    page.mouse.move(*end, steps=2)
    page.mouse.up()


def add_classes(page, *names):
    for name in names:
        page.fill("#new-class", name)
        press_keys(page, ["Enter"])
