"""The page's Markdown, against markdown-it's, and on replies that mean harm."""

import random
import re
import socket
from html.parser import HTMLParser

import pytest
from markdown_it import MarkdownIt
from playwright.sync_api import expect

from tests.support.command import PATIENCE

DRAW = """async ([texts, step]) => {
  const { MarkdownView } = await import("./page/markdown/view.js");
  return texts.map((text) => {
    const view = new MarkdownView();
    for (let end = step; step && end < text.length; end += step) view.update(text.slice(0, end), false);
    view.update(text, true);
    return view.node.innerHTML;
  });
}"""

SAMPLES = [
    "# One\n## Two ##\n#nospace\n\nTitle\n===\n\nSub\n---\n\n***\n\n- - -",
    "*a* **b** ***c*** _d_ __e__ ~~f~~ **a *b* c** *a **b** c* *a**b**c* **a*",
    "snake_case_name, 2 * 3 * 4, a*b*c, **bold:** text, (**x**), \\*not\\*, ~5 to ~6, &lt;a&gt; &amp;",
    "`a` ``b ` c`` ` d ` `*e*` `` `f` `` `unclosed",
    '[a *b*](https://x.test/a_(b) "t") <https://y.test/> [no link] [c] (d) [`e`](mailto:a@b.test)',
    "- a\n- b\n  - c\n    - d\n- e\nlazy\n\n+ f\n\n3. g\n4. h\n\n   more\n1) i",
    "1. Run:\n   ```sh\n   ls\n\n     -l\n   ```\n2. Done\n\nAfter\n2024. A year",
    "> a\nlazy\n> > b\n>\n> - c\n\n> d",
    "Before\n| a | b | c |\n|:--|:-:|--:|\n| `x\\|y` | **2** | 3 |\n\na | b\n--|--\n1 | 2\n\nx | y",
    "````md\n```js\nlet a\n```\n````\n~~~\n<b>\n~~~\n\n    indented\n\n      more\n\n```python\nopen",
    "a\r\nb\r\n\r\n- c\r\n\t- d\r\n",
    "<div>\n<b>bold</b>\n</div>",
]

BLOCKS = [
    *("plain *words* here", "two\n**lines**", "## Head `code`", "---", "> quote\n> - item", "1. a\n2. b"),
    *("- a\n  - b\n- c", "- a\n\n  b", "```c\nint a;\n\n// b\n```", "| a | b |\n|---|--:|\n| 1 | 2 |"),
]

SCRAPS = [*"\n\n\n\n *_`>-|#=[]\t", "a", "b ", "1. ", "- ", "```", "    ", "a|b\n-|-", "](https://x.test)"]


class Outline(HTMLParser):
    """The structure and words of some HTML, without what two renderers may fairly differ in."""

    IGNORED = ("div", "figure", "span", "thead", "tbody")

    def __init__(self, html, heading_offset=0):
        super().__init__()
        self.parts, self._offset = [], heading_offset
        self.feed(re.sub("<figcaption>.*?</figcaption>", "", html))

    def handle_starttag(self, tag, attributes):
        found = dict(attributes)
        side = re.search("center|right", found.get("class", "") + found.get("style", ""))
        start = found.get("start", "1") if tag == "ol" else ""
        self._add(tag, f"<{{}} {found.get('href', '')}{start}{side[0] if side else ''}>")

    def handle_endtag(self, tag):
        if tag != "hr":
            self._add(tag, "</{}>")

    def _add(self, tag, form):
        if re.fullmatch(r"h\d", tag):
            tag = f"h{int(tag[1]) + self._offset}"
        if tag not in self.IGNORED:
            self.parts.append(form.format({"s": "del"}.get(tag, tag)))

    def handle_data(self, data):
        self.parts.append(data)

    def __str__(self):
        return re.sub(r"\n*(<[^>]*>)\n*", r"\1", "".join(self.parts))


def reference(text):
    markdown = MarkdownIt("commonmark", {"html": False}).enable(["table", "strikethrough"])
    tokens = markdown.parse(text)
    for token in tokens:
        token.hidden = False  # we always keep an item's paragraphs
    return markdown.renderer.render(tokens, markdown.options, {})


@pytest.fixture(scope="module")
def page(browser, site):
    with browser.new_page() as page:
        page.goto(site.url)
        yield page


def test_it_agrees_with_markdown_it(page):
    rng = random.Random(0)
    texts = SAMPLES + ["\n\n".join(rng.choices(BLOCKS, k=4)) for _ in range(100)]
    for text, drawn in zip(texts, page.evaluate(DRAW, [texts, 0]), strict=True):
        assert str(Outline(drawn)) == str(Outline(reference(text), heading_offset=2)), text


def test_a_streamed_reply_ends_as_a_whole_one_does(page):
    rng = random.Random(0)
    texts = SAMPLES + ["".join(rng.choices(SCRAPS, k=30)) for _ in range(100)]
    whole = page.evaluate(DRAW, [texts, 0])
    for step in (1, 7):
        assert page.evaluate(DRAW, [texts, step]) == whole
    long = ["```py\n" + "x = 1\n" * 1500 + "```\nend", "- *item*\n" * 800]
    assert page.evaluate(DRAW, [long, 400]) == page.evaluate(DRAW, [long, 0])


def test_highlighting_names_tokens_and_changes_no_character(page):
    samples = {
        "python": ("if f('#'): # 1", ["keyword:if", "name:f", "string:'#'", "comment:# 1"]),
        "JS": ("/* a */ let b = `c`", ["comment:/* a */", "keyword:let", "string:`c`"]),
        "rust": ("&'a str, 'b', 2", ["string:'b'", "number:2"]),
        "sql": ("Select 'a' -- b", ["keyword:Select", "string:'a'", "comment:-- b"]),
        "json": ('{"a": "b", "c": null}', ['name:"a"', 'string:"b"', 'name:"c"', "keyword:null"]),
        "sh": ("echo $A a#b # c", ["name:$A", "comment:# c"]),
        "constructor": ("if 1", []),
    }
    fenced = [f"```{language}\n{code}\n```" for language, (code, _) in samples.items()]
    for (code, kinds), drawn in zip(samples.values(), page.evaluate(DRAW, [fenced, 0]), strict=True):
        assert [":".join(found) for found in re.findall(r'<span class="(\w+)">(.*?)</span>', drawn)] == kinds
        assert str(Outline(drawn)) == f"<pre ><code >{code}</code></pre>"


@pytest.mark.parametrize("unit", ["word ", "a\n\n", "- a\n", "> a\n", "|a|\n|-|\n"])
def test_the_work_of_streaming_grows_as_the_reply_does(page, unit):
    """Counts the characters put in new nodes. Drawing all anew at each step would give 16 times as many."""
    count = """async ([unit, length]) => {
      const { MarkdownView } = await import("./page/markdown/view.js");
      const [view, text] = [new MarkdownView(), unit.repeat(length / unit.length)];
      const { append } = Element.prototype;
      let work = 0;
      Element.prototype.append = function (child) {
        work += child.length ?? 1;
        if (this.matches(".markdown")) append.call(this, child);
      };
      for (let end = 0; end < length; end += 200) view.update(text.slice(0, end), false);
      Element.prototype.append = append;
      return work;
    }"""
    short, long = (page.evaluate(count, [unit, length]) for length in (8_000, 32_000))
    assert 0 < long < 8 * short


def test_hostile_text_neither_hangs_nor_nests_deeply(page):
    depths = """async (length) => {
      const { MarkdownView } = await import("./page/markdown/view.js");
      const many = (unit) => unit.repeat(length / unit.length);
      const code = (language, text) => "```" + language + "\\n" + text;
      const depth = (node) => 1 + [...node.children].reduce((most, child) => Math.max(most, depth(child)), 0);
      const texts = [
        ...["[", "*", "*a ", "_a ", ">", "- ", "[a](", "<http:", "#", "|", "\\\\", "&"]
          .map((unit) => many(unit) + "x"),
        many("*a ") + many("a* "), "a" + many(" ") + "b", "# a" + many("#") + "b", "http://" + many("."),
        "[a](" + many(" "), many("|a") + "\\n" + many("|-"), "a " + many("`"),
        code("c", many("/* ")), code("py", many("a")), code("json", '"' + many('\\\\"')),
        code("yaml", many("a-")), code("html", many("<!-- ")), code("css", many("a-")),
      ];
      return texts.map((text) => {
        const view = new MarkdownView();
        view.update(text, true);
        return depth(view.node);
      });
    }"""
    assert max(page.wait_for_function(depths, arg=200_000, timeout=1000 * PATIENCE).json_value()) < 64


def test_only_a_reply_with_an_endless_word_goes_without_kerning(user, script):
    script.lines = ["word " * 250, "[a](" * 250]
    for rule in ("auto", "none"):
        user.ask("Go")
        expect(user.answer).to_have_css("font-kerning", rule)


def test_a_reply_full_of_html_stays_text_and_fetches_nothing(user, script, site):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        trap = f"http://127.0.0.1:{listener.getsockname()[1]}"
        markup = (
            f'<script>window.ran = 1</script><img src="{trap}/a" onerror="window.ran = 1">'
            f'<iframe src="{trap}/b"></iframe><style>@import "{trap}/c";</style><svg onload="window.ran = 1">'
        )
        unsafe = ["javascript:window.ran=1", "JaVa\x01Script:1", "data:text/html,x", trap[5:], "/v1/settings"]
        links = " ".join(f"[a]({target})" for target in unsafe)
        script.lines = [
            f"<think>{markup}</think>{markup}\n\n{links} ![cat]({trap}/d)\n\n"
            f'```"><img/src={trap}/e>\n{markup}\n```\n\n|<img src=x>|\n|-|'
        ]
        requested = []
        user.page.on("request", lambda request: requested.append(request.url))
        user.ask(markup)
        user.reply.get_by_text("Thoughts").click()
        expect(user.reply.locator(".thoughts p")).to_have_text(markup)
        expect(user.answer.locator("p").first).to_have_text(markup)
        expect(user.answer).to_contain_text(links)
        expect(user.reply.get_by_role("link", name="Image: cat")).to_have_attribute("href", f"{trap}/d")
        anchors = user.reply.locator("a").evaluate_all("(all) => all.map((a) => [a.href, a.rel])")
        assert all(href.startswith(f"{trap}/") and rel == "noopener noreferrer" for href, rel in anchors)
        user.press("Drafters")
        expect(user.reply.locator(".pieces")).to_contain_text(markup)

        active = (
            ":is(#thread, #conversations, #announcer) :is(script, img, iframe, style, [onload], [onerror])"
        )
        expect(user.page.locator(active)).to_have_count(0)
        assert user.page.evaluate("window.ran") is None
        own = {f"{site.url}/{path}" for path in ("v1/chat/completions", "v1/models", "page/icon.svg")}
        assert set(requested) <= own
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_the_browser_itself_would_stop_markup_and_requests(page):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        attempts = """async (trap) => {
          const image = Object.assign(new Image(), { src: trap });
          const tries = [image.decode(), fetch(trap), (async () => (document.body.innerHTML = "<b>"))()];
          return (await Promise.allSettled(tries)).map((outcome) => outcome.status);
        }"""
        assert page.evaluate(attempts, f"http://127.0.0.1:{listener.getsockname()[1]}/") == ["rejected"] * 3
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
