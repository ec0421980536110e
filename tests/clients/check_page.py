"""The page in headless Chromium, against tiny K3. Arguments: the server's URL and its key.

Screenshots go to the folder in DELTAFIN_SCREENSHOTS, if that is set.
"""

import json
import os
import re
import shutil
import sys
from typing import Any

from playwright.sync_api import Page, Route, expect, sync_playwright

URL, KEY = sys.argv[1:]
CHAT = "**/v1/chat/completions"
MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"
expect.set_options(timeout=60_000)


def send(page: Page, text: str, **fields: Any) -> None:
    """Sends a message, with fields that the page has no controls for."""

    def extend(route: Route) -> None:
        route.continue_(post_data=json.dumps(json.loads(route.request.post_data or "") | fields))

    page.route(CHAT, extend, times=1)
    page.fill("#input", text)
    page.press("#input", "Enter")


def asks_for_the_key(page: Page) -> None:
    for key, outcome in [("wrong", "That key was refused"), (KEY, "deltafin-kimi-k3")]:
        page.fill("#key", key)
        page.press("#key", "Enter")
        expect(page.get_by_text(outcome)).to_be_visible()


def chats_with_folded_thinking(page: Page) -> None:
    page.fill("#limit", "60")
    send(page, "Why is the river blue?", thinking_budget=20)
    expect(page.locator(".facts")).to_contain_text("60 tokens")
    expect(page.locator("details .text")).to_be_hidden()
    page.click("summary")
    expect(page.locator("details .text")).to_be_visible()
    expect(page.locator(".content")).not_to_be_empty()


def keeps_markup_as_text(page: Page) -> None:
    page.fill("#limit", "")
    page.select_option("#effort", "none")
    schema = {"name": "markup", "schema": {"const": MARKUP}}
    send(page, MARKUP, response_format={"type": "json_schema", "json_schema": schema})
    expect(page.locator(".facts")).to_have_count(2)
    expect(page.locator(".content").last).to_contain_text(MARKUP)
    expect(page.locator("#turns img, #turns b")).to_have_count(0)


def draws_the_metrics(page: Page) -> None:
    expect(page.locator("#speed")).to_have_attribute("data-top", re.compile("[1-9]"))
    expect(page.locator("#hits polyline")).to_have_count(1)
    expect(page.locator("#drives li")).to_have_count(1)
    if folder := os.environ.get("DELTAFIN_SCREENSHOTS"):
        page.screenshot(path=f"{folder}/page.png")


def shows_the_prefill_and_stops(page: Page) -> None:
    page.click("#new")
    send(page, "The mill by the river. " * 1000)
    expect(page.locator(".waiting")).to_contain_text(re.compile(r"Reading the prompt, \d+%"))
    page.click("#stop")
    expect(page.locator(".facts")).to_have_text("Stopped")
    expect(page.locator("#state")).to_have_text("Idle")


def keeps_a_refused_message(page: Page) -> None:
    send(page, "Again", n=0)
    expect(page.locator(".error")).to_contain_text("n is 0")
    expect(page.locator("#input")).to_have_value("Again")


with sync_playwright() as playwright:
    flags = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
    browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
    page = browser.new_page(viewport={"width": 1280, "height": 800})
    faults: list[str] = []
    page.on("pageerror", lambda error: faults.append(str(error)))
    page.on("console", lambda line: None if "status of 40" in line.text else faults.append(line.text))
    page.on("request", lambda request: None if request.url.startswith(URL) else faults.append(request.url))
    page.goto(URL)
    asks_for_the_key(page)
    chats_with_folded_thinking(page)
    keeps_markup_as_text(page)
    draws_the_metrics(page)
    shows_the_prefill_and_stops(page)
    keeps_a_refused_message(page)
    assert not faults, faults
