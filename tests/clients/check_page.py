"""The page in headless Chromium. Arguments: the `deltafin` program, a tiny K3 with a vision tower, and the fixtures.

It starts, freezes and kills its own server. Screenshots go to the folder in DELTAFIN_SCREENSHOTS, if that is set.
"""

import base64
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any

from playwright.sync_api import Page, Route, expect, sync_playwright

PROGRAM, MODEL, FIXTURES = sys.argv[1:]
KEY = "sesame"
IMAGE = Path(FIXTURES, "tiny-k3-vision/images/rgb.png")
MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"
# The model then says nothing but `!`, until it is stopped.
ENDLESS = {"logit_bias": {"0": 100}}
expect.set_options(timeout=30_000)


class Server:
    """`deltafin serve`, which keeps its port when it is started again."""

    url = "http://127.0.0.1:0"

    def start(self, model: str = MODEL) -> None:
        flags = ["--model", model, "--port", self.url.rsplit(":")[-1], "--api-key", KEY, "--threads=1", "--draft=off"]
        self.process = subprocess.Popen([PROGRAM, "serve", *flags], stderr=subprocess.PIPE, text=True)
        self.url = next(
            found[1] for line in self.process.stderr or [] if (found := re.search(r"at (http://.*)/v1", line))
        )

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()


server = Server()
# The bodies of the requests that started an answer, and fields for them that the page has no controls for.
sent: list[Any] = []
extra: dict[str, Any] = {}
faults: list[str] = []


def intercept(route: Route) -> None:
    sent.append(json.loads(route.request.post_data or ""))
    route.continue_(post_data=json.dumps(sent[-1] | extra))


def visit(page: Page) -> Page:
    page.on("pageerror", lambda error: faults.append(str(error)))
    page.on("console", lambda line: None if "Failed to load resource" in line.text else faults.append(line.text))
    page.on("request", lambda request: None if request.url.startswith(server.url) else faults.append(request.url))
    page.on("dialog", lambda dialog: dialog.accept() if dialog.type == "confirm" else faults.append(dialog.message))
    page.route(re.compile("/answers/[0-9a-f]+$"), intercept)
    page.goto(server.url)
    for key, outcome in [("wrong", "That key was refused"), (KEY, "deltafin-kimi-k3")]:
        page.fill("#key", key)
        page.press("#key", "Enter")
        expect(page.get_by_text(outcome)).to_be_visible()
    return page


def screenshot(page: Page, name: str) -> None:
    if folder := os.environ.get("DELTAFIN_SCREENSHOTS"):
        page.screenshot(path=f"{folder}/{name}.png")


def send(page: Page, text: str, **fields: Any) -> None:
    extra.clear()
    extra.update(fields)
    page.fill("#input", text)
    page.press("#input", "Enter")
    expect(page.locator(".user").last).to_contain_text(text[:40])


def click(page: Page, label: str, turn: int = -1) -> None:
    page.locator("article").nth(turn).get_by_role("button", name=label, exact=True).click()


def facts(page: Page, text: str) -> None:
    expect(page.locator(".facts").last).to_contain_text(text)


def new_chat(page: Page, effort: str, limit: str) -> None:
    page.click("#new")
    page.evaluate("document.querySelector('#more').open = true")
    page.select_option("#effort", effort)
    page.fill("#limit", limit)


def marks(page: Page) -> int:
    return (page.locator(".content").last.text_content() or "").count("!")


def grows(page: Page) -> None:
    expect(page.locator(".content").last).to_contain_text("!" * (marks(page) + 5))


def keeps_the_chat_the_draft_and_the_settings(page: Page) -> None:
    new_chat(page, "low", "40")
    page.fill("#system", "Be brief.")
    page.set_input_files("#files", IMAGE)
    expect(page.locator("#attached img")).to_have_count(1)
    send(page, "Why is the river blue?", thinking_budget=10)
    facts(page, "40 tokens")
    system, question = sent[-1]["messages"]
    assert system["content"] == "Be brief." and sent[-1]["reasoning_effort"] == "low"
    assert question["content"][0]["image_url"]["url"].endswith(base64.b64encode(IMAGE.read_bytes()).decode())
    expect(page.locator("details .text")).to_be_hidden()
    page.click("article summary")
    expect(page.locator("details .text")).to_be_visible()
    expect(page.locator(".content")).not_to_be_empty()

    page.fill("#input", "Half a thought")
    paste = """bytes => { const clipboardData = new DataTransfer();
        clipboardData.items.add(new File([new Uint8Array(bytes)], "a.png", {type: "image/png"}));
        document.querySelector("#input").dispatchEvent(new ClipboardEvent("paste", {clipboardData})); }"""
    page.evaluate(paste, list(IMAGE.read_bytes()))
    expect(page.locator("#attached img")).to_have_count(1)
    answer = page.locator(".content").text_content() or ""
    page.click("#new")
    expect(page.locator("article, #attached img")).to_have_count(0)
    page.click("#chats a")
    page.reload()
    expect(page.locator(".content")).to_have_text(answer)
    expect(page.locator("img[src^='data:']")).to_have_count(2)
    for control, value in [
        ("#input", "Half a thought"),
        ("#system", "Be brief."),
        ("#effort", "low"),
        ("#limit", "40"),
    ]:
        expect(page.locator(control)).to_have_value(value)

    with page.expect_download() as download:
        page.click("#download")
    resume = [PROGRAM, "--model", MODEL, "--no-server", "--max-new=1", "--resume", str(download.value.path())]
    said = subprocess.run(resume, check=True, input="/effort\n/continue\n", capture_output=True, text=True).stderr
    assert "> Why is the river blue?" in said and "The effort is low" in said
    page.click("#more summary")
    page.fill("#system", "")


def regenerates_edits_and_deletes(page: Page) -> None:
    new_chat(page, "none", "8")
    for question in ["One", "Two", "Three"]:
        send(page, question)
        facts(page, "8 tokens")
    click(page, "Regenerate")
    facts(page, "temperature 1, seed")
    click(page, "Edit", 0)
    page.fill(".editor textarea", "First")
    page.press(".editor textarea", "Enter")
    expect(page.locator(".user")).to_have_text(["First"])
    facts(page, "8 tokens")
    click(page, "Earlier version")
    expect(page.locator(".user")).to_have_text(["One", "Two", "Three"])
    click(page, "Delete", 1)
    expect(page.locator(".user")).to_have_text(["One", "Three"])
    expect(page.locator(".versions:visible")).to_contain_text(["1 of 2", "2 of 2"])
    send(page, "Four")
    facts(page, "8 tokens")
    assert [message["content"] for message in sent[-1]["messages"][::2]] == ["One", "Three", "Four"]
    click(page, "Edit", 0)
    page.fill(".editor textarea", "A secret")
    page.click("#chats [aria-current] button")
    expect(page.locator("article")).to_have_count(0)
    assert "A secret" not in page.evaluate("JSON.stringify(localStorage)")
    send(page, "One")
    facts(page, "Repeated from the server's memory")
    expect(page.locator(".facts")).not_to_contain_text("a second")


def renders_markdown_and_keeps_markup_as_text(page: Page) -> None:
    new_chat(page, "none", "")
    send(
        page, MARKUP, response_format={"type": "json_schema", "json_schema": {"name": "m", "schema": {"const": MARKUP}}}
    )
    expect(page.locator(".content")).to_contain_text(MARKUP)
    expect(page.locator("#turns img, #turns b")).to_have_count(0)

    chat = json.loads(Path(FIXTURES, "page-chat-v1.json").read_text())
    deep = chat | {
        "id": "deep",
        "turns": [chat["turns"][0] | {"answer": {"reasoning": "", "content": ">" * 9999 + "Down"}}],
    }
    put = """chats => new Promise(done => indexedDB.open("deltafin").onsuccess = ({target}) => {
        const all = target.result.transaction("chats", "readwrite");
        chats.forEach(chat => all.objectStore("chats").put(chat));
        all.oncomplete = () => done(); })"""
    page.evaluate(put, [chat, deep])
    page.reload()
    page.click("#chats a[href='#deep']")
    expect(page.locator(".block")).to_have_text("Down")
    page.click(f"#chats a[href='#{chat['id']}']")
    expect(page.locator(".content ol ul code")).to_have_text("care")
    expect(page.locator(".content td.right")).to_have_text("13.6")
    expect(page.locator(".content a")).to_have_text(["pixel"])
    expect(page.locator("#turns img")).to_have_count(0)
    page.click(".content li .code button")
    assert page.evaluate("navigator.clipboard.readText()") == "```sh\nls -l\n```\n"
    screenshot(page, "markdown")


def survives_a_double_click_and_stops(page: Page) -> None:
    new_chat(page, "max", "")
    extra.clear()
    extra.update(ENDLESS)
    page.fill("#input", "Think")
    page.dblclick("#send", delay=80)
    expect(page.locator("#input")).to_be_focused()
    click(page, "Answer now")
    grows(page)
    expect(page.locator("#speed")).to_have_attribute("data-top", re.compile("[1-9]"))
    expect(page.locator("#drives li")).to_contain_text(re.compile(f"^{re.escape(MODEL)}.*% busy"))
    screenshot(page, "answering")
    page.keyboard.press("Escape")
    facts(page, "Stopped")
    expect(page.locator("#state")).to_have_text("Idle")

    shown = marks(page)
    send(page, "The mill by the river. " * 1500)
    expect(page.locator(".waiting").last).to_contain_text(re.compile(r"prompt, \d+% · \d+ s so far · about .* left"))
    screenshot(page, "prefill")
    assert sent[-1]["messages"][1]["content"] == "!" * shown
    page.click("#stop")
    expect(page.locator("#input")).to_be_focused()
    facts(page, "Stopped")
    expect(page.locator("#state")).to_have_text("Idle")
    expect(page.locator("#hits output")).to_have_text("–")


def goes_on_without_the_page(page: Page) -> Page:
    new_chat(page, "none", "")
    send(page, "Go on", **ENDLESS)
    grows(page)
    requests = len(sent)
    page.reload()
    grows(page)
    page.close()
    page = visit(page.context.new_page())
    grows(page)
    page.context.set_offline(True)
    expect(page.locator("article .error")).to_contain_text("cannot be reached")
    page.context.set_offline(False)
    grows(page)
    expect(page.locator("article .error")).to_be_empty()

    server.process.send_signal(signal.SIGSTOP)
    expect(page.locator("#state")).to_have_text("Server not reachable")
    expect(page.locator("aside output")).to_have_text(["–"] * 3)
    server.process.send_signal(signal.SIGCONT)
    grows(page)
    assert len(sent) == requests

    server.kill()
    expect(page.locator("article .error")).to_contain_text("deltafin serve")
    expect(page.locator("#state")).to_have_text("Server not reachable")
    screenshot(page, "stopped")
    shown = marks(page)
    server.start()
    expect(page.locator("article .error")).to_contain_text("Continue goes on")
    click(page, "Continue")
    grows(page)
    assert sent[-1]["messages"][-1] == {
        "role": "assistant",
        "content": "!" * shown,
        "reasoning_content": "",
        "partial": True,
    }

    # A stop that the server did not hear reaches it later.
    page.context.set_offline(True)
    page.click("#stop")
    expect(page.locator("article .error")).to_contain_text("may still be answering")
    page.context.set_offline(False)
    facts(page, "Stopped")
    expect(page.locator("#state")).to_have_text("Idle")

    # What is written while the tab is closed outlasts the server.
    send(page, "Overnight", **ENDLESS)
    grows(page)
    shown = marks(page)
    page.close()
    server.process.terminate()
    server.process.wait()
    server.start()
    page = visit(page.context.new_page())
    expect(page.locator("article .error").last).to_contain_text("was stopped during this answer")
    expect(page.locator(".content").last).to_contain_text("!" * (shown + 1))
    return page


def shares_a_chat_with_another_tab(page: Page) -> None:
    new_chat(page, "none", "4")
    send(page, "Shared")
    facts(page, "4 tokens")
    other = visit(page.context.new_page())
    page.fill("#system", "Be kind.")
    expect(other.locator("#instructions")).to_have_text("Be kind.")
    click(other, "Edit")
    other.fill(".editor textarea", "Shared and edited")
    other.reload()
    other.press(".editor textarea", "Enter")
    expect(page.locator(".user")).to_have_text(["Shared and edited"])
    facts(page, "4 tokens")
    assert sent[-1]["messages"][0]["content"] == "Be kind."
    other.close()
    page.fill("#system", "")
    page.fill("#input", "A draft")
    for left in [["Shared"], []]:
        click(page, "Delete")
        expect(page.locator(".user")).to_have_text(left)
    expect(page.locator("#input")).to_have_value("A draft")


def explains_a_refusal(page: Page) -> None:
    new_chat(page, "none", "")
    send(page, "Again", n=0)
    expect(page.locator("article .error")).to_contain_text(re.compile("is 0.*press Continue"))
    page.set_input_files("#files", Path(FIXTURES, "README.md"))
    expect(page.locator("#notice")).to_contain_text("not a PNG")


def fits_a_phone_and_another_model(page: Page) -> None:
    page.set_viewport_size({"width": 360, "height": 720})
    page.click("#list")
    screenshot(page, "phone-list")
    page.click(f"#chats a[href='#{'a' * 32}']")
    expect(page.locator(".content table")).to_be_visible()
    screenshot(page, "phone")
    server.kill()
    expect(page.locator("#state")).to_have_text("Server not reachable")
    screenshot(page, "phone-stopped")
    misfits = """() => [...document.querySelectorAll("button, select, input, summary, #state, #model")].filter(node => {
        const {width, height, right} = node.getBoundingClientRect();
        const isSmall = node.tagName !== "SPAN" && Math.min(width, height) < 44;
        return node.checkVisibility() && (isSmall || right > innerWidth || node.scrollWidth > width + 1);
    }).map(node => node.outerHTML)"""
    assert page.evaluate(misfits) == [], page.evaluate(misfits)
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    server.start(str(Path(FIXTURES, "tiny-granite-moe")))
    expect(page.locator("#model")).to_have_text("deltafin-granite-moe")
    expect(page.locator("#thinking:visible, #attach:visible")).to_have_count(0)


server.start()
try:
    with sync_playwright() as playwright:
        flags = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
        rights = ["clipboard-read", "clipboard-write"]
        page = visit(browser.new_context(viewport={"width": 1280, "height": 800}, permissions=rights).new_page())
        keeps_the_chat_the_draft_and_the_settings(page)
        regenerates_edits_and_deletes(page)
        renders_markdown_and_keeps_markup_as_text(page)
        survives_a_double_click_and_stops(page)
        page = goes_on_without_the_page(page)
        shares_a_chat_with_another_tab(page)
        explains_a_refusal(page)
        fits_a_phone_and_another_model(page)
finally:
    server.kill()
    assert not faults, faults
