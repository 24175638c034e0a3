import pytest

from tests.review.page_support import wait_until_idle


@pytest.fixture
def open_page(browser):
    """Yield a page factory, and assert afterwards that no page raised an error or requested a URL of another server."""
    errors = []
    pages = []

    def open_page(link, **options):
        page = browser.new_page(**options)
        pages.append(page)
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda message: "TypeError" in message.text and errors.append(message.text))
        page.on("request", lambda request: request.url.startswith(link) or errors.append(request.url))
        page.goto(link)
        page.wait_for_selector("#image-title:not(:empty)")
        wait_until_idle(page)
        return page

    yield open_page
    for page in pages:
        page.close()
    assert errors == []
