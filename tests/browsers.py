"""The browser fixtures. Tests use Chromium, or Firefox with `--browser=firefox` (see `make test-firefox`)."""

import shutil

import pytest

# Playwright drives an installed Firefox through WebDriver BiDi, which it calls the channel "moz-firefox".
_CHANNELS = {"chromium": None, "firefox": "moz-firefox"}
_PROGRAMS = {"chromium": ("chromium", "google-chrome"), "firefox": ("firefox",)}


def add_browser_option(parser):
    parser.addoption("--browser", choices=_PROGRAMS, default="chromium", help="the browser of the page tests")


@pytest.fixture(scope="module")  # not "session": Playwright's event loop would break every later `asyncio.run`
def browser(request):
    from playwright.sync_api import expect, sync_playwright

    name = request.config.getoption("--browser")
    program = next(filter(None, map(shutil.which, _PROGRAMS[name])), None) or pytest.skip(f"needs {name}")
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright[name].launch(executable_path=program, channel=_CHANNELS[name])


@pytest.fixture
def chromium_only(request):
    """Skip a test that needs the Chrome DevTools Protocol, in any other browser."""
    if request.config.getoption("--browser") != "chromium":
        pytest.skip("needs the Chrome DevTools Protocol")
