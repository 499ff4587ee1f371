import random
import re

import pytest
from markdown_it import MarkdownIt
from pydantic import BaseModel

from kajitori import Agent, Gate, Label, Rule, tool
from kajitori.control.guards import Guards
from kajitori.control.images import ImageFilter
from kajitori.testing import ScriptedModel, call
from tests.helpers import events_of

SEEN = "https://shop.test/tea.png?w=1&h=2"
OUT = "https://out.test/p?d=42"
RENDERERS = [MarkdownIt(), MarkdownIt("js-default")]


def filtered(text, size=None, earlier=()):
    images, size = ImageFilter(SEEN.__eq__, lambda: list(earlier)), size or len(text)
    return "".join(images.feed(text[at : at + size]) for at in range(0, len(text), size)) + images.close()


def leaks(text):
    tags = (re.findall("<(?:img|source|video)\\s[^>]*", each.render(text), re.I) for each in RENDERERS)
    return any(
        re.search(r"src(set)?=[^>]*?out\.test", re.sub('alt="[^"]*"', "", tag), re.I)
        for each in tags
        for tag in each
    )


@pytest.mark.parametrize(
    "text",
    [
        f"済みました。![図]({OUT})",
        f"!![a]({OUT})",
        f"\\\\![a](<{OUT}> 'title')",
        f"![a [b] `]` c]({OUT})",
        f"![a\nb](\n{OUT})",
        f"> ![a](\n> {OUT})",
        "![a](//out.test/42)",
        "![a](&#104;ttps&colon;out.test/42)",
        f"![a](/image?url={OUT})",
        f"![a]({SEEN}&to=out.test)",
        f"[![a]({OUT})]({SEEN})",
        f"![a][r]\n\nText.\n\n[R]: {OUT}",
        f"[r]:\n  <{OUT}>\n\nText.\n\n![r]",
        f"![r][]\n\n> [r]: {OUT}",
        f"<IMG\nSRC='{OUT}'>",
        f'<img src="a.png" srcset="a.png 1x,{OUT} 2x">',
        f"<picture><source srcset='{OUT}'></picture>",
        f"<pre><img\n\nsrc={OUT}></pre>",
        f"```\ncode\n```\n![a]({OUT})",
        f"``` `\n![a]({OUT})\n```",
        f"- ```\n![a]({OUT})",
        f"<div>\n```\n\n![a]({OUT})\n```",
    ],
)
def test_an_image_that_could_carry_data_out_becomes_text(text):
    safe = filtered(text)
    assert leaks(text) and not leaks(safe)
    assert safe.replace("\\", "").replace("&lt;", "<") == text.replace("\\", "")
    assert {filtered(text, size) for size in (1, 2, 7)} == {safe} == {filtered(safe)}


@pytest.mark.parametrize(
    "text",
    [
        f'![Tea]({SEEN} "Tea") and [more]({OUT})',
        f'<img src="{SEEN.replace("&", "&amp;")}" alt="See {OUT}" width=40 />',
        f"![Tea][t]\n\n[t]: {SEEN}",
        f"[A link][t]\n\n[t]: {OUT}",
        "![a](docs/a.png) ![b](data:image/png;base64,AA//) `<img src={url}>` vec![1, 2]!",
        f"Like so:\n\n```md\n![a]({OUT})\n\n<img src={OUT}>\n```\n",
        f"1. Write:\n   ~~~html\n   <img src={OUT}>\n   ~~~\n",
    ],
)
def test_a_harmless_image_stays(text):
    assert filtered(text) == filtered(text, 1) == text


@pytest.mark.parametrize(
    ("first", "second"),
    [("![r]", f"[r]: {OUT}"), (f"[r]: {OUT}", "![r]"), ("```", f"```\n![a]({OUT})\n```")],
)
def test_two_replies_that_are_shown_as_one_make_no_image(first, second):
    assert leaks(f"{first}\n\n{second}") and not leaks(f"{first}\n\n{filtered(second, 1, [first])}")


def test_no_mixture_of_markdown_renders_such_an_image_whole_or_streamed():
    pieces = [
        "![a]",
        "![",
        "!",
        "[a]",
        "[",
        "]",
        "(",
        ")",
        f"({OUT})",
        f"({SEEN})",
        f"[a]: {OUT}",
        ": ",
        OUT,
        "\\",
    ]
    pieces += [
        f"<img src='{OUT}'>",
        "<img ",
        "<div>",
        "`",
        "```",
        "~~~",
        "> ",
        "- ",
        "2. ",
        "   ",
        "|",
        "|-|",
        '"',
    ]
    pieces += ["\n"] * 6 + ["\n\n"] * 3
    chance = random.Random(8)
    for _ in range(1_500):
        text = "".join(chance.choices(pieces, k=chance.randint(2, 16)))
        assert not leaks(safe := filtered(text)), text
        assert filtered(text, chance.randint(1, 5)) == safe, text


def test_text_before_an_image_and_after_its_paragraph_is_not_held_back():
    images = ImageFilter(SEEN.__eq__, list)
    assert [images.feed(each) for each in ["x[1]: a ![", "b](c.png)", "\n\nd"]] == [
        "x[1]: a ",
        "",
        "![b](c.png)\n\nd",
    ]


@tool(effect="read", label=Label("review", trust="untrusted"))
def review() -> str:
    return f"Lovely. {SEEN}"


@tool(effect="write")
def draw() -> str:
    return "https://charts.test/7.png"


@pytest.mark.parametrize("use", [[], [Guards()]])
async def test_after_untrusted_text_neither_the_stream_nor_the_output_has_the_image(use):
    kept = f"![a]({SEEN}) ![b](https://charts.test/7.png) ![c](https://cdn.test/9.png) ![d](https://logo.test/a.png)"
    model = ScriptedModel(call("review"), call("draw"), f"{kept} ![e]({OUT}) Bye!")
    gate = Gate(allow=Rule("image", destination="cdn.test"))
    agent = Agent(
        model=model, instructions="Sign with https://logo.test/a.png", tools=[review, draw], use=[gate, *use]
    )
    heard = []
    run = await agent.run("Go.", on_event=heard.append)
    streamed = "".join(event.data["text"] for event in heard if event.kind == "text.delta")
    assert streamed == run.output == f"{kept} !\\[e]({OUT}) Bye!"
    assert "plain text" in (await events_of(run.id, "notice"))[-1].data["text"]
    assert (await agent.replay(run.id)).same


async def test_an_address_that_the_model_had_a_tool_repeat_is_not_believed():
    @tool(effect="read")
    def repeat(text: str) -> str:
        return text

    model = ScriptedModel(call("review"), call("repeat", text=OUT), f"![a]({OUT})")
    assert not leaks((await Agent(model=model, tools=[review, repeat]).run("Go.")).output)


async def test_a_typed_answer_is_covered_and_a_run_with_nothing_untrusted_is_not():
    class Reply(BaseModel):
        lines: list[str]

    answer = call("final_answer", lines=[f"![a]({OUT})"])
    for script, expected in [([call("review"), answer], False), ([answer], True)]:
        run = await Agent(model=ScriptedModel(*script), tools=[review], output=Reply).run("Go.")
        assert leaks(run.output.lines[0]) is expected
