"""What the server sends, to browsers and to others. These need no browser."""

import re
from pathlib import Path

import pytest

from forerun.server import page
from tests.support.serving import client_for

STATIC = Path(page.__file__).parent / "static"
BROWSER = {"accept": "text/html,application/xhtml+xml,application/xml;q=0.9,*/*;q=0.8"}


@pytest.fixture
def http(site):
    with client_for(site.url) as client:
        yield client


def test_a_browser_gets_the_page_under_a_policy_that_allows_only_its_own_files(http):
    response = http.get("/", headers=BROWSER)
    assert response.text.startswith("<!doctype html>")
    assert response.headers["vary"] == "accept"
    policy = dict(rule.split(" ", 1) for rule in response.headers["content-security-policy"].split("; "))
    assert policy.pop("require-trusted-types-for") == "'script'"
    assert policy["default-src"] == policy["frame-ancestors"] == policy["form-action"] == "'none'"
    assert set(policy.values()) == {"'none'", "'self'"}


@pytest.mark.parametrize(
    "headers",
    [
        {},
        {"accept": "application/json"},
        {"accept": "text/html, image/gif, */*", "user-agent": "Java/17.0.2"},
    ],
)
def test_other_clients_get_the_json(http, headers):
    assert http.get("/", headers=headers).json() == {"status": "ok"}


def test_every_file_is_served_and_nothing_else(http):
    for file in STATIC.rglob("*.*"):
        if file.name != "index.html":
            assert http.get(f"/page/{file.relative_to(STATIC).as_posix()}").content == file.read_bytes()
    for path in ("/page/", "/page/__init__.py", "/page/%2e%2e/__init__.py", "/page/index.html"):
        assert http.get(path).status_code == 404


@pytest.mark.parametrize("path", ["/", "/page/main.js", "/v1/models"])
def test_the_guards_hold(http, site, path):
    def status(**headers):
        return http.get(path, headers=BROWSER | headers).status_code

    assert status(origin=site.url) == 200
    assert status(host="other.test") == 403
    assert status(host="other.test", origin="http://other.test") == 403
    assert status(origin=f"http://127.0.0.1:{site.port + 1}") == 403
    assert status(origin="null") == 403


def test_no_script_parses_html_or_names_another_host():
    for file in STATIC.rglob("*.*"):
        text = file.read_text("utf-8").replace("http://www.w3.org/2000/svg", "")
        assert not re.search(r"(?:inner|outer|Adjacent|set)HTML|DOMParser|\beval\(|https?://", text), file
