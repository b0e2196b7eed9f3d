"""Conversations outlast reloads and other tabs, and the page says when they cannot."""

import json
from pathlib import Path

from playwright.sync_api import expect

from tests.page.harness import ENDLESS

VERSION_1 = Path(__file__).with_name("conversations-1.json")

PUT = """async (records) => {
  const opening = indexedDB.open("forerun");
  await new Promise((resolve) => (opening.onsuccess = resolve));
  const transaction = opening.result.transaction("conversations", "readwrite");
  for (const record of records) transaction.objectStore("conversations").put(record);
  await new Promise((resolve) => (transaction.oncomplete = resolve));
}"""

BLOCK = """for (const name of ["indexedDB", "localStorage", "sessionStorage"]) {
  Object.defineProperty(window, name, { get() { throw new DOMException("denied", "SecurityError"); } });
}"""


def texts(conversations):
    return sorted([message["content"] for message in each["messages"]] for each in conversations)


def test_a_reload_in_mid_reply_keeps_the_text_so_far_and_the_unsent_message(user, script):
    script.lines = [ENDLESS, "Whole."]
    user.send("A story")
    user.wait_until_stored(lambda stored: "Once upon a time" in str(stored))
    user.box.fill("half a thou")
    user.page.reload()
    expect(user.answer).to_contain_text("Once upon a time")
    expect(user.reply.locator(".note")).to_contain_text("unfinished")
    expect(user.box).to_have_value("half a thou")
    user.press("Retry")
    expect(user.answer).to_have_text("Whole.")
    expect(user.listed).to_have_text(["A story"])


def test_conversations_are_switched_exported_and_deleted(user, script):
    script.lines = [ENDLESS, "<think>Hm.</think>**Paris**"]
    user.send("A story")
    expect(user.answer).to_contain_text("Once upon")
    user.press("New chat")
    user.configure({"System prompt": "Be brief."})
    user.ask("France's capital?")
    assert user.download("Export this chat") == (
        "france-s-capital.md",
        "# France's capital?\n\n## System\n\nBe brief.\n\n## You\n\nFrance's capital?\n\n"
        "## tiny\n\n> Hm.\n\n**Paris**\n",
    )
    expect(user.listed).to_have_text(["France's capital?", "A story"])

    user.listed.last.click()
    expect(user.button("Stop")).to_be_visible()
    user.press("Delete “A story”")
    user.press("Delete")
    expect(user.listed).to_have_text(["France's capital?"])
    user.page.reload()
    user.listed.first.click()
    expect(user.answer).to_have_text("Paris")
    assert texts(user.stored()) == [["France's capital?", "**Paris**"]]


def test_two_tabs_follow_each_other_and_keep_both_sides_of_a_conflict(user, visit, script):
    script.lines = ["1", "2", "3", "4"]
    user.ask("a")
    user.wait_until_stored(lambda stored: texts(stored) == [["a", "1"]])
    other = visit(user.page.url)
    expect(other.answer).to_have_text("1")
    other.ask("b")
    expect(user.answer).to_have_text("2")

    user.press("Edit")  # which keeps this tab from following
    other.ask("c")
    other.wait_until_stored(lambda stored: "3" in texts(stored)[0])
    user.page.get_by_label("Edit your message").fill("d")
    user.press("Send edit")
    expect(user.notices).to_contain_text("Another tab changed this conversation")
    user.wait_until_stored(lambda stored: texts(stored) == [[*"a1b2c3"], [*"a1b2d4"]])
    expect(other.listed).to_have_count(2)
    assert user.page.url != other.page.url


def test_a_full_storage_is_said_and_saving_resumes_when_there_is_room(profile, site, visit, script):
    script.lines = ["Kept in memory.", "Saved."]
    devtools = profile.new_cdp_session(profile.new_page())
    devtools.send("Storage.overrideQuotaForOrigin", {"origin": site.url, "quotaSize": 1})
    user = visit()
    user.ask("Hello")
    expect(user.notices).to_contain_text("storage is full")
    assert texts(user.exported()["conversations"]) == [["Hello", "Kept in memory."]]
    devtools.send("Storage.overrideQuotaForOrigin", {"origin": site.url})
    user.ask("Again")
    expect(user.notices).to_be_empty()
    user.wait_until_stored(lambda stored: texts(stored) == [["Hello", "Kept in memory.", "Again", "Saved."]])


def test_a_blocked_storage_is_said_and_the_chat_goes_on(profile, visit, script):
    script.lines = ["Still here."]
    profile.add_init_script(BLOCK)
    user = visit()
    expect(user.notices).to_contain_text("blocks this page")
    user.ask("Hello")
    user.press("New chat")
    expect(user.replies).to_have_count(0)
    user.listed.first.click()
    expect(user.answer).to_have_text("Still here.")
    assert texts(user.exported()["conversations"]) == [["Hello", "Still here."]]


def test_version_1_opens_and_newer_or_damaged_records_are_left_alone(user):
    file = json.loads(VERSION_1.read_text("utf-8"))
    [good] = file["conversations"]
    newer = good | {"id": "newer", "title": "Newer", "version": 2, "updated": 2}
    looped = good | {"id": "looped", "title": "Looped", "updated": 1, "last": 0}
    looped["messages"] = [{"role": "user", "content": "", "parent": 0}]
    user.page.evaluate(PUT, [good, newer, looped])
    user.page.reload()
    for title, reason in (("Newer", "a newer version"), ("Looped", "it is damaged")):
        user.listed.filter(has_text=title).click()
        expect(user.notices).to_contain_text(reason)
    user.listed.first.click()
    expect(user.answer).to_have_text("Hi there.")
    expect(user.reply.locator(".verdict")).to_contain_text("2.5")
    expect(user.reply.locator(".versions")).to_have_text("2 of 2")
    assert user.exported() == file | {"conversations": [good, newer, looped]}
