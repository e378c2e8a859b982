"""Playwright fixtures and helpers for tests of the web page. Importing it skips the module without Playwright."""

import os
import shutil

import pytest

from support.polling import wait_until
from support.serving import TOKEN

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    executable = os.environ.get("CHROMIUM") or shutil.which("chromium")
    assert executable, "install chromium, or set CHROMIUM to a browser's path"
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=executable)


@pytest.fixture
def page(browser):
    """A page that fails the test on a script error, a policy violation or a request to another host."""
    with browser.new_context(permissions=["clipboard-read", "clipboard-write"]) as context:
        page = context.new_page()
        errors = []
        page.on("pageerror", errors.append)
        page.on("console", lambda message: "Failed to load resource" in message.text or errors.append(message.text))
        page.on("request", lambda request: request.url.startswith("http://127.0.0.1:") or errors.append(request.url))
        yield page
    assert errors == []


def open_view(page, server, view="runs"):
    page.goto(f"{server.url}/#token={TOKEN}")
    expect(page.locator("h1")).to_have_text("Runs")
    page.goto(f"{server.url}/#/{view}")


def click_button(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def copy_with_button(page, name):
    page.evaluate("navigator.clipboard.writeText('')")
    click_button(page, name)
    return wait_until(lambda: page.evaluate("navigator.clipboard.readText()"))
