"""The server's page in headless Chromium. It runs in the environment of requirements.txt, and prints what it saw."""

import json
import shutil
import sys

from playwright.sync_api import expect, sync_playwright

JOB = json.load(sys.stdin)
ORIGIN = f"http://127.0.0.1:{JOB['port']}"
FLAGS = ["--use-fake-device-for-media-stream", "--use-fake-ui-for-media-stream", "--mute-audio", "--no-proxy-server"]
# Keeps the loudest sample of each buffer that the page plays.
LISTEN = """
window.played = [];
const start = AudioBufferSourceNode.prototype.start;
AudioBufferSourceNode.prototype.start = function (at) {
  const peak = this.buffer.getChannelData(0).reduce((most, sample) => Math.max(most, Math.abs(sample)), 0);
  played.push({ seconds: this.buffer.duration, peak });
  start.call(this, at);
};
"""


def speak(page):
    page.evaluate("played.length = 0")
    with page.expect_request("**/speech") as request:
        page.get_by_role("button", name="Speak").click()
    expect(page.locator("#result:visible, #error:visible")).to_have_count(1)
    expect(page.get_by_role("alert")).to_be_hidden()
    with page.expect_download() as download:
        page.get_by_role("link", name="Download").click()
    download.value.save_as(JOB["download"])
    return {"sent": request.value.post_data_json, "played": page.evaluate("played"), "first": page.inner_text("#first")}


def main(page):
    seen = {"requests": [], "errors": []}
    page.on("request", lambda request: seen["requests"].append(request.url))
    page.on("pageerror", lambda error: seen["errors"].append(error.message))
    page.add_init_script(LISTEN)
    page.goto(ORIGIN)
    page.get_by_label("API key").fill(JOB["key"])
    page.get_by_label("Text").fill(JOB["text"])
    page.get_by_label("Voice", exact=True).select_option(JOB["voice"])
    seen["picked"] = speak(page)

    page.get_by_role("button", name="Record").click()
    page.wait_for_timeout(1500)
    page.get_by_role("button", name="Finish").click()
    expect(page.locator("#voice option:checked")).to_have_text("Your recording")
    seen["recorded"] = speak(page)

    page.locator("#file").set_input_files(JOB["clip"])
    expect(page.locator("#voice option:checked")).to_contain_text(".wav")
    seen["uploaded"] = speak(page)

    seen["overflow"] = []
    for width in (360, 1280):
        page.set_viewport_size({"width": width, "height": 800})
        seen["overflow"].append(page.evaluate("document.documentElement.scrollWidth") - width)

    page.get_by_label("Text").fill("a" * 5000)
    page.get_by_role("button", name="Speak").click()
    expect(page.get_by_role("alert")).to_be_visible()
    seen["refusal"] = page.get_by_role("alert").inner_text()
    json.dump(seen, sys.stdout)


expect.set_options(timeout=60_000)
with sync_playwright() as playwright:
    browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=FLAGS)
    main(browser.new_page())
    browser.close()
