import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.page.harness import Director, Site, User
from tests.support.chats import chat_folder, chat_model
from tests.support.command import PATIENCE
from tools.page_screenshot import BROWSERS, launch


@pytest.fixture(scope="package")
def browser():
    """Not for the session: Playwright's event loop would be in the way of later tests' own."""
    if not any(map(shutil.which, BROWSERS)):
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("Chromium is not on PATH")
    expect.set_options(timeout=1000 * PATIENCE)
    with sync_playwright() as playwright, launch(playwright) as chromium:
        yield chromium


@pytest.fixture(scope="package")
def folder(tmp_path_factory):
    return chat_folder("qwen3", tmp_path_factory.mktemp("page") / "tiny", max_position_embeddings=8192)


@pytest.fixture(scope="package")
def model(folder):
    with chat_model(folder) as model:
        yield model


@pytest.fixture(scope="package")
def director(model):
    return Director(model)


@pytest.fixture(scope="package")
def site(model, director):
    with Site(model) as site:
        yield site


@pytest.fixture
def script(director):
    director.lines.clear()
    return director


@pytest.fixture
def profile(browser):
    """Has empty storage. The test fails if a script throws, or the security policy stops anything."""
    faults = []
    with browser.new_context(permissions=["clipboard-read", "clipboard-write"]) as context:
        context.set_default_timeout(1000 * PATIENCE)
        context.on("weberror", lambda error: faults.append(error.error.stack))
        context.on(
            "console", lambda line: "Content Security Policy" in line.text and faults.append(line.text)
        )
        yield context
    assert faults == []


@pytest.fixture
def visit(profile, site):
    def new_tab(url=site.url):
        user = User(profile.new_page())
        user.page.goto(url)
        return user

    return new_tab


@pytest.fixture
def user(visit):
    user = visit()
    expect(user.page.get_by_label("Model", exact=True)).to_be_enabled()
    return user
