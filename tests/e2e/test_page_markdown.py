"""The web page's Markdown, in Chromium. The page's files are all that it needs, so no server runs."""

# ruff: noqa: F811

from pathlib import Path

import pytest

import server
from tests.e2e.browser import browser  # noqa: F401

WEB = Path(server.__file__).parent / "web"
RENDER = """async (pieces) => {
    const { Markdown } = await import("./markdown.js");
    const markdown = new Markdown(true, (change) => change());
    document.body.replaceChildren(markdown.element);
    for (const piece of pieces) {
        markdown.append(piece);
        markdown.flush();
    }
}"""


@pytest.fixture(scope="module")
def page(browser):
    """Every request of its own is answered from the folder, and any other fails."""

    def answer(route):
        name = route.request.url.removeprefix("http://localhost/")
        if name:
            route.fulfill(path=WEB / name)
        else:
            route.fulfill(body="<!doctype html>", content_type="text/html")

    page = browser.new_page()
    page.route("**", answer)
    page.goto("http://localhost/")
    yield page
    page.close()


def html_of(page, *pieces):
    page.evaluate(RENDER, list(pieces))
    html = page.evaluate("document.body.firstChild.innerHTML")
    for plain in ' target="_blank" rel="noopener noreferrer"', '<button type="button" class="copy">Copy</button>':
        html = html.replace(plain, "")
    return html


def code(text):
    return f'<div class="code"><pre><code>{text}</code></pre></div>'


INLINE = {
    "*a* **b** ***c***": "<em>a</em> <strong>b</strong> <em><strong>c</strong></em>",
    "_a_ __b__": "<em>a</em> <strong>b</strong>",
    "~~a~~ **b *c* d**": "<s>a</s> <strong>b <em>c</em> d</strong>",
    "**Note:** (*so*), **A**pple": "<strong>Note:</strong> (<em>so</em>), <strong>A</strong>pple",
    "这是**重点：**内容": "这是<strong>重点：</strong>内容",
    "**2*3*4** and *2*3*": "<strong>2*3*4</strong> and <em>2*3</em>",
    "`*a*` `` ` `` \\*b\\*": "<code>*a*</code> <code>`</code> *b*",
    "one  \ntwo\\\nthree": "one<br>two<br>three",
    '[*a*](https://e.test/a_(b) "t")': '<a href="https://e.test/a_(b)"><em>a</em></a>',
    "![](https://e.test/p)": '<a href="https://e.test/p">https://e.test/p</a>',
    "[![a](https://e.test/p)](https://e.test/)": '<a href="https://e.test/">a</a>',
    "<https://e.test/>": '<a href="https://e.test/">https://e.test/</a>',
    "<a@e.test>": '<a href="mailto:a@e.test">a@e.test</a>',
    "[a][X] [x]\n\n[x]: https://e.test/": '<a href="https://e.test/">a</a> <a href="https://e.test/">x</a>',
}
BLOCKS = {
    "# A #\nB\n---\n***\n#no": "<h1>A</h1><h2>B</h2><hr><p>#no</p>",
    "> a\nb\n> > c\n\nd": "<blockquote><p>a<br>b</p><blockquote><p>c</p></blockquote></blockquote><p>d</p>",
    "a\n- b\n  - c\n- d": "<p>a</p><ul><li><p>b</p><ul><li><p>c</p></li></ul></li><li><p>d</p></li></ul>",
    "3. a\n\n   ```\n   \tb\n   ```\n4. c": (
        '<ol start="3"><li><p>a</p>' + code("\tb\n") + "</li><li><p>c</p></li></ol>"
    ),
    "In\n1984. So": "<p>In<br>1984. So</p>",
    "````md\n```\n# a\n````\nb": code("```\n# a\n") + "<p>b</p>",
    "~~~\n*open*": code("*open*\n"),
    "    a\n\n    b\n\nc": code("a\n\nb\n") + "<p>c</p>",
    "So:\na | b\n:-:|--:\n`\\|` | 2 | 3\n|4|": (
        '<p>So:</p><div class="table"><table><thead><tr><th class="center">a</th><th class="right">b</th></tr></thead>'
        '<tbody><tr><td class="center"><code>|</code></td><td class="right">2 | 3</td></tr>'
        '<tr><td class="center">4</td><td colspan="1"></td></tr></tbody></table></div>'
    ),
}
EXAMPLES = {source: f"<p>{html}</p>" for source, html in INLINE.items()} | BLOCKS


@pytest.mark.parametrize("source", EXAMPLES)
def test_a_text_is_shown_the_same_whether_it_comes_whole_or_letter_by_letter(page, source):
    assert html_of(page, source) == EXAMPLES[source] == html_of(page, *source)


@pytest.mark.parametrize(
    "source",
    [
        "2*3*4 and a*b*c, 2 * 3 * 4, (a+b)*(c+d)*e, 2*π*r, x**2 + y**2, 2**3**4, f(*args, **kwargs)",
        "snake_case_name, _private and other_name, __init__.py, self.__dict__, __call__()",
        "~5 or ~6, `open, **open, table[i](x), [1]: Smith",
        "[a](javascript:alert(1)) [b](data:text/html,x) [c](//e.test) <javascript:alert(1)> [d]\n\n[d]: javascript:x",
        "<b>a</b> &amp; <img src=x>",
    ],
)
def test_formulas_names_html_and_unsafe_links_stay_as_they_were_written(page, source):
    page.evaluate(RENDER, [source])
    assert page.locator(".text > p").all_text_contents() == source.split("\n\n")
    assert page.locator(".text > p *").count() == 0


HOSTILE = {
    "a wide table of short rows": "|a" * 1000 + "\n" + "|-" * 1000 + "\n" + "|a\n" * 1000,
    "the widest table of short rows": "|a" * 64 + "\n" + "|-" * 64 + "\n" + "|a\n" * 1000,
    "nested quotes and lists": "> - " * 20_000 + "a",
    "nested emphasis": "*a " * 20_000 + "a* " * 20_000,
    "nested links": "[" * 20_000 + "a" + "](http://e.test)" * 20_000,
    "links that never end": "[a](" * 20_000 + "<" * 20_000,
}


@pytest.mark.parametrize("name", HOSTILE)
def test_a_hostile_text_makes_no_more_elements_than_it_has_characters_and_no_deep_tree(page, name):
    page.evaluate(RENDER, [HOSTILE[name]])
    count = page.evaluate("selector => document.querySelectorAll(selector).length", ".text *")
    too_deep = page.evaluate("selector => document.querySelector(selector) !== null", ".text" + " > *" * 70)
    assert 0 < count <= len(HOSTILE[name]) and not too_deep


def test_a_selection_stays_while_its_paragraph_grows(page):
    selected = page.evaluate("""async () => {
        const { Markdown } = await import("./markdown.js");
        const markdown = new Markdown(true, (change) => change());
        document.body.replaceChildren(markdown.element);
        markdown.append("- One two");
        markdown.flush();
        const text = markdown.element.querySelector("p").firstChild;
        getSelection().setBaseAndExtent(text, 0, text, 3);
        markdown.append(" three **four**\\n- five");
        markdown.flush();
        return String(getSelection());
    }""")
    assert selected == "One"
