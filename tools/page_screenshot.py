"""Takes the README's picture of the chat page: a real reply, coloured by drafter, with its replay.

    python tools/page_screenshot.py [-m MODEL] [-o docs/chat-page.png]

Run it on an idle machine, since the picture shows both speeds. It needs Playwright, and Chromium on PATH.
"""

import argparse
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import expect, sync_playwright

BROWSERS = ("chromium", "chromium-browser", "google-chrome")
FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
WARM_UP = "Why is the sky blue?"
PROMPT = "Write a Python function that checks whether a number is prime."
MAX_BYTES = 200_000
PATIENCE_MS = 120_000


def launch(playwright):
    path = next(filter(None, map(shutil.which, BROWSERS)), None)
    if path is None:
        sys.exit(f"none of {', '.join(BROWSERS)} is on PATH")
    return playwright.chromium.launch(executable_path=path, args=FLAGS)


@contextmanager
def served(model):
    """Yields the server's address."""
    command = [sys.executable, "-m", "forerun", "serve", "--port", "0", "--temp", "0", "-m", model]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            notes = []
            for line in server.stderr:
                notes.append(line)
                if line.startswith("listening on "):
                    break
            else:
                sys.exit(f"the server did not start:\n{''.join(notes)}")
            yield line.split()[-1]
        finally:
            server.terminate()


def ask(page, text):
    page.get_by_role("button", name="New chat").click()
    expect(page.locator("#welcome")).to_be_visible()
    page.get_by_label("Message", exact=True).fill(text)
    page.keyboard.press("Enter")
    expect(page.get_by_role("button", name="Replay without speculation")).to_be_visible()


def photograph(page, output):
    ask(page, WARM_UP)
    ask(page, PROMPT)
    page.get_by_role("button", name="Replay without speculation").click()
    expect(page.locator(".verdict")).not_to_contain_text("Replaying")
    print(page.locator(".replay").inner_text())
    expect(page.locator(".verdict")).to_contain_text("The same text", timeout=1)
    page.get_by_role("button", name="Drafters").click()
    page.get_by_label("Message", exact=True).hover()
    hidden = page.locator("#scroller").evaluate("(node) => node.scrollHeight - node.clientHeight")
    page.set_viewport_size({**page.viewport_size, "height": page.viewport_size["height"] + hidden})
    page.screenshot(path=output)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("-m", "--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("-o", "--output", type=Path, default=Path(__file__).parents[1] / "docs/chat-page.png")
    arguments = parser.parse_args()
    expect.set_options(timeout=PATIENCE_MS)
    with served(arguments.model) as url, sync_playwright() as playwright, launch(playwright) as browser:
        page = browser.new_page(viewport={"width": 1080, "height": 560}, device_scale_factor=1.25)
        page.goto(url)
        photograph(page, arguments.output)
    if (size := arguments.output.stat().st_size) > MAX_BYTES:
        sys.exit(f"{arguments.output} has {size} bytes, but the limit is {MAX_BYTES}")


if __name__ == "__main__":
    main()
