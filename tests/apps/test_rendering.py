import html
import random

import pytest
from markdown_it import MarkdownIt
from selectolax.lexbor import LexborHTMLParser

from kajitori.apps.rendering import render
from kajitori.language import language_of, system_language

MARKDOWN = MarkdownIt("commonmark").enable(["table", "strikethrough"])
PIECES = [*"\\`*_[]()<>|~&#-+=!.:1 aあ", "```", "<b>", "&amp;", "1. ", "![x](http://h/i)", "\n", "---"]


@pytest.fixture
def fill(tmp_path):
    (tmp_path / "words.toml").write_text('hello = {en = "Hi {name}", ja = "{name}様"}', encoding="utf-8")

    def fill(name, template, language="en", **values):
        (tmp_path / name).write_text(template, encoding="utf-8")
        return render(str(tmp_path / "app.py"), name, language, **values)

    return fill


@pytest.mark.slow
@pytest.mark.parametrize(
    ("template", "tag"),
    [
        ("{{ v }}", "p"),
        ("- {{ v }}", "li"),
        ("| h |\n|---|\n| {{ v }} |", "td"),
        ("x {{ v | code }}", "code"),
    ],
)
def test_any_value_stays_text_in_markdown(fill, template, tag):
    chance = random.Random(0)
    for _ in range(300):
        value = "".join(chance.choices(PIECES, k=chance.randint(1, 6))) + "z"
        node = LexborHTMLParser(MARKDOWN.render(fill("t.md", template, v=value))).css_first(tag)
        assert node.text().split() == value.split() and len(node.css("*")) == 1, value


def test_a_block_cannot_be_closed_from_inside(fill):
    value = "a\n```\n# b"
    assert MARKDOWN.render(fill("t.md", "{{ v | block }}", v=value)) == f"<pre><code>{value}\n</code></pre>\n"


def test_html_is_escaped_and_links_are_only_to_pages(fill):
    template = (
        '{% extends "page.html" %}{% block body %}<a href="{{ u | link }}">{{ say("hello", name=v) }}</a>'
        "{% endblock %}"
    )
    page = fill("t.html", template, "ja", u="javascript:alert(1)", v="<script>\x1b")
    assert f'<a href="#">{html.escape("<script>")}\ufffd様</a>' in page and '<html lang="ja">' in page
    assert fill("l.md", "[a]({{ u | link }})", u="https://h/a_(b) c") == "[a](https://h/a_%28b%29%20c)"


@pytest.mark.parametrize(
    ("text", "language"),
    [
        ("Content Security Policy とは", "ja"),
        ("Content-Security-Policy の設定方法は?", "ja"),
        ("脆弱性調査", "ja"),
        ("要約して https://developer.mozilla.org/en-US/docs/Web/HTTP/Headers/Content-Security-Policy", "ja"),
        ("宛先は taro.yamada@mail.example.co.jp", "ja"),
        ("What did 田中 say about the estimate?", "en"),
        ("", "en"),
    ],
)
def test_language_is_that_of_the_prose(text, language):
    assert language_of(text) == language


def test_the_setting_comes_before_the_locale(monkeypatch):
    monkeypatch.delenv("KAJITORI_LANG")
    monkeypatch.setenv("LC_ALL", "ja_JP.UTF-8")
    assert system_language() == "ja"
    monkeypatch.setenv("KAJITORI_LANG", "en")
    assert system_language() == "en"
