"""A user's conversation with the real server."""

import re

from playwright.sync_api import expect

from tests.page.harness import ENDLESS, Director, Site
from tests.support.chats import chat_folder, chat_model
from tests.support.hub import imitation_hub
from tests.support.serving import eventually, served_pool, stored_at


def test_a_reply_has_folded_thoughts_markdown_and_code_to_copy(user, script):
    code = 'def greet():\n\treturn "héllo <b>"  # 🙂'
    script.lines = [f"<think>Let me *see*.</think>## Plan\n\n```python\n{code}\n```\n\nDone.", "Again."]
    user.ask("Greet <i>me</i>")
    expect(user.page.locator(".bubble")).to_have_text("Greet <i>me</i>")
    expect(user.reply.get_by_role("heading", name="Plan")).to_be_visible()
    expect(user.reply.locator("code .keyword")).to_have_text(["def", "return"])
    expect(user.page.get_by_role("status")).to_contain_text("Done.")

    expect(user.reply.get_by_text("Let me see.")).to_be_hidden()
    user.reply.get_by_text("Thoughts").click()
    expect(user.reply.get_by_text("Let me see.")).to_be_visible()

    user.press("Copy code")
    assert user.page.evaluate("navigator.clipboard.readText()") == code
    user.page.evaluate("window.clipboard = navigator.clipboard; delete Navigator.prototype.clipboard")
    user.press("Copy reply")  # as over plain HTTP from another machine
    assert user.page.evaluate("clipboard.readText()").startswith("## Plan")

    user.ask("More")
    assert re.search("Greet <i>me</i>.*## Plan.*More", script.prompts[-1], re.DOTALL)


def test_a_reply_streams_with_its_speed_and_stops_and_is_retried_and_edited(user, script, model):
    script.lines = [ENDLESS, "Second try.", "To the edit."]
    user.send("A story")
    expect(user.answer).to_contain_text("Once upon a time")
    expect(user.reply.locator(".figures")).to_contain_text(re.compile(r"[\d.]+ tokens/s · \d+ tokens"))
    expect(user.reply).to_have_attribute("aria-busy", "true")
    user.page.keyboard.press("Escape")
    expect(user.reply.locator(".note")).to_have_text("Stopped.")
    eventually(lambda: model.pages()[0] == 0)
    assert len(user.answer.inner_text()) < len(ENDLESS) - 1

    user.press("Retry")
    expect(user.answer).to_have_text("Second try.")
    user.wait()
    assert "Once upon" not in script.prompts[-1]

    user.press("Edit")
    user.page.get_by_label("Edit your message").fill("A poem")
    user.page.keyboard.press("Enter")
    expect(user.answer).to_have_text("To the edit.")
    user.wait()
    assert "A poem" in script.prompts[-1] and "A story" not in script.prompts[-1]

    user.press("Previous version")
    expect(user.answer).to_have_text("Second try.")
    user.press("Previous version")
    expect(user.answer).to_contain_text("Once upon a time")


def test_settings_reach_the_model_and_a_replay_repeats_a_sampled_reply(user, script):
    user.press("Settings")
    expect(user.page.get_by_label("Min-p")).to_have_attribute("placeholder", "0.05")
    user.page.get_by_label("Top-p").fill("7")
    user.press("Save")
    expect(user.page.get_by_role("dialog")).to_be_visible()
    user.press("Cancel")
    user.configure({"System prompt": "Be brief.", "Temperature": 2, "Top-k": 0, "Token limit": 24})
    user.ask("Anything")
    assert "system\nBe brief." in script.prompts[-1]
    assert user.sent[-1].items() >= {"temperature": 2, "top_k": 0, "max_tokens": 24}.items()
    assert not {"seed", "top_p"} & user.sent[-1].keys()

    user.configure({"System prompt": "Be long.", "Temperature": 0})  # a replay takes the reply's own
    user.press("Replay without speculation")
    expect(user.reply.locator(".verdict")).to_contain_text("The same text")
    [reply] = user.exported()["conversations"][0]["messages"][1:]
    assert user.sent[-1] == user.sent[-2] | {"seed": reply["seed"], "speculation": {"draft": "none"}}
    assert reply["replay"]["content"] == reply["content"]


def test_tokens_are_coloured_by_drafter_and_a_replay_shows_both_speeds_or_a_difference(user, script):
    line = "one two three, " * 12 + "end"
    script.lines = [f"<think>Hm.</think>{text}" for text in (line, line, line + "!")]
    user.press("Drafters")
    user.ask("Count")
    pieces = user.reply.locator(".pieces span").evaluate_all(
        "(all) => all.map((s) => [s.textContent, s.dataset.drafter, getComputedStyle(s).backgroundColor])"
    )
    assert "".join(text for text, _, _ in pieces) == f"Hm.{line}"
    expect(user.reply.locator(".pieces > div")).to_have_text(["Hm.", line])
    colours = {drafter: colour for _, drafter, colour in pieces}
    assert "" in colours and len(set(colours.values())) == len(colours) > 1
    expect(user.reply.locator(".legend li")).to_have_count(len(colours))

    user.press("Replay without speculation")
    expect(user.reply.locator(".verdict")).to_contain_text(re.compile(r"The same text.*\d\.\d. the speed"))
    expect(user.reply.locator(".bars .figure")).to_have_text([re.compile(r"\d tokens/s")] * 2)
    user.press("Replay without speculation")
    expect(user.reply.locator(".verdict")).to_contain_text("The text differs")
    expect(user.reply.locator(".replayed")).to_have_text(f"Hm. {line}!")


def test_a_full_context_is_said_and_an_edit_gets_past_it(visit, folder):
    with chat_model(folder, context=128) as model, Site(model) as site:
        Director(model).lines = ["word " * 200, "Fits."]
        user = visit(site.url)
        user.ask("Go on")
        expect(user.reply.locator(".note")).to_contain_text("The context is full")
        expect(user.page.locator("#context")).to_have_text("Context: 128 of 128 tokens")
        user.ask("And then?")
        expect(user.reply.locator(".note")).to_contain_text("no longer fits in the model")
        expect(user.page.locator(".bubble").last).to_have_text("And then?")
        user.page.get_by_role("button", name="Edit").first.click()
        user.press("Send edit")
        expect(user.answer).to_have_text("Fits.")


def test_a_server_that_goes_away_costs_no_text_and_may_come_back(visit, model, script):
    script.lines = [ENDLESS, "Back again."]
    with Site(model) as site:
        user = visit(site.url)
        user.send("A story")
        expect(user.answer).to_contain_text("Once upon a time")
        site.vanish()
        expect(user.reply.locator(".note")).to_contain_text("connection to the server was lost")
        expect(user.answer).to_contain_text("Once upon a time")
        user.ask("Hello?")
        expect(user.reply.locator(".note")).to_contain_text("cannot be reached")
        site.start()
        user.ask("Now?")
        expect(user.answer).to_have_text("Back again.")
        assert [turn["role"] for turn in user.sent[-1]["messages"]] == ["user", "assistant", "user"]
        assert "Hello?\n\nNow?" in script.prompts[-1]


def test_the_page_asks_for_the_key_and_keeps_it_only_if_told_to(visit, folder):
    def give(user, key):
        user.page.get_by_label("API key").fill(key)
        user.press("Connect")

    with chat_model(folder, api_key="sesame") as model, Site(model) as site:
        Director(model).lines = ["Welcome."]
        user = visit(site.url)
        give(user, "wrong")
        expect(user.page.get_by_role("dialog")).to_contain_text("refused that key")
        give(user, "sesame")
        user.ask("Hello")
        expect(user.answer).to_have_text("Welcome.")
        assert "sesame" not in user.page.evaluate("JSON.stringify(localStorage)") + str(user.exported())

        other = visit(site.url)
        other.press("Cancel")
        expect(other.notices).to_contain_text("API key is missing")
        other.press("Try again")
        other.page.get_by_label("Remember").check()
        give(other, "sesame")
        expect(visit(site.url).page.get_by_label("Model", exact=True)).to_have_value(model.name)


def test_the_picker_lists_stored_models_and_a_conversation_keeps_its_own(visit, tmp_path, monkeypatch):
    with imitation_hub(tmp_path, monkeypatch):
        for name in ("test/a", "test/b"):
            chat_folder("qwen3", stored_at(tmp_path / "cache", name))
        with served_pool(default_model="test/b", max_tokens=4) as http:
            user = visit(str(http.base_url))
            picker = user.page.get_by_label("Model", exact=True)
            expect(picker.get_by_role("option")).to_have_text(["test/b", "test/a"])
            picker.select_option("test/a")
            user.ask("Hello")
            expect(user.reply.locator(".figures")).to_have_attribute("title", re.compile(r"^test/a, seed \d"))
            expect(user.page.locator("#context")).to_contain_text("Context")
            user.press("New chat")
            picker.select_option("test/b")
            user.listed.first.click()
            expect(picker).to_have_value("test/a")
