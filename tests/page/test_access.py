"""The page by keyboard, by screen reader, on a phone, and in both themes."""

import pytest
from playwright.sync_api import expect

WIDE = f"""<think>Hm.</think>{"w" * 90} [link](mailto:a@b.test)

> quoted

```js
const a = f("{"x" * 80}", 1); // note
```

{"|column" * 9}
{"|-" * 9}
"""

FAINTEST = """() => {
  const channels = (colour) => colour.match(/[\\d.]+/g).map(Number);
  const linear = (c) => (c <= 10 ? c / 3294.6 : ((c / 255 + 0.055) / 1.055) ** 2.4);
  const light = ([r, g, b]) => 0.2126 * linear(r) + 0.7152 * linear(g) + 0.0722 * linear(b) + 0.05;
  const behind = (node) => {
    const colour = channels(getComputedStyle(node).backgroundColor);
    return colour[3] === 0 ? behind(node.parentElement) : colour;
  };
  const hasText = (node) => [...node.childNodes].some((child) => child.data?.trim());
  const shown = [...document.body.querySelectorAll("*")].filter((n) => n.checkVisibility() && hasText(n));
  return Math.min(...shown.map((node) => {
    const pair = [channels(getComputedStyle(node).color), behind(node)].map(light);
    return Math.max(...pair) / Math.min(...pair);
  }));
}"""


def tab_to(user, name, key="Tab"):
    for _ in range(25):
        user.page.keyboard.press(key)
        if user.page.evaluate("document.activeElement.ariaLabel ?? document.activeElement.innerText") == name:
            return
    pytest.fail(f"{name} cannot be reached by keyboard")


def test_the_keyboard_is_enough_and_every_control_has_a_name(user, script):
    script.lines = ["Yes.", "Yes.", "No."]
    keyboard = user.page.keyboard
    keyboard.press("Enter")
    expect(user.replies).to_have_count(0)
    for key in ("a", "Shift+Enter", "b", "Enter"):
        keyboard.press(key)
    user.wait()
    assert user.sent[-1]["messages"] == [{"role": "user", "content": "a\nb"}]

    tab_to(user, "Replay without speculation", "Shift+Tab")
    keyboard.press("Enter")
    expect(user.page.get_by_role("status")).to_contain_text("The same text")
    expect(user.button("Replay without speculation")).to_be_focused()
    tab_to(user, "Retry", "Shift+Tab")
    keyboard.press("Enter")
    expect(user.page.get_by_role("status")).to_have_text("No.")
    expect(user.box).to_be_focused()

    def unnamed():
        nodes = user.page.context.new_cdp_session(user.page).send("Accessibility.getFullAXTree")["nodes"]
        roles = ("button", "link", "textbox", "combobox", "spinbutton", "dialog")
        controls = [node for node in nodes if node.get("role", {}).get("value") in roles]
        assert len(controls) > 10
        return [node for node in controls if not node["name"]["value"]]

    assert unnamed() == []
    tab_to(user, "Settings", "Shift+Tab")
    keyboard.press("Enter")
    assert unnamed() == []
    keyboard.press("Escape")
    expect(user.button("Settings")).to_be_focused()


def test_it_fits_a_phone_and_is_legible_in_both_themes(user, script):
    script.lines = [WIDE, WIDE]
    user.page.set_viewport_size({"width": 320, "height": 640})
    user.ask("q" * 90)
    user.press("Replay without speculation")
    user.wait()
    backgrounds = set()
    for scheme in ("light", "dark"):
        user.page.emulate_media(color_scheme=scheme)
        backgrounds.add(user.page.evaluate("getComputedStyle(document.body).backgroundColor"))
        for _ in ("text", "tokens"):
            assert user.page.evaluate(FAINTEST) >= 4.5  # WCAG's level AA
            assert user.page.locator("html, #scroller").evaluate_all(
                "(all) => all.every((node) => node.scrollWidth <= node.clientWidth)"
            )
            user.press("Drafters")
    assert len(backgrounds) == 2

    expect(user.listed).to_have_count(0)
    user.press("Conversations")
    expect(user.listed).to_have_count(1)
    user.page.keyboard.press("Escape")
    expect(user.button("Conversations")).to_be_focused()
