import json
import subprocess
import sys
from datetime import date
from typing import Literal

import pytest
from pydantic import BaseModel, Field

from kajitori.core.errors import ModelError, UsageError
from kajitori.core.messages import Image, Message, Text, ToolCall, ToolResult
from kajitori.core.model import Epoch, Listener, ModelSettings, Request, ToolSpec
from kajitori.models.local import LocalModel, runtime, status
from kajitori.models.local.chatml import Transcript, signature
from kajitori.models.local.model import render

RECIPE = {"wire": "local", "version": 1, "opening": [7], "thinks": True}
SEARCH = ToolSpec("search", "Find text.", {"type": "object", "properties": {"query": {"type": "string"}}})
EPOCH = Epoch("Be brief.", (SEARCH,))
QUESTION = Message("user", (Text("見積は？"),))
CALL = '<tool_call>\n{"name": "search", "arguments": {"query": "見積"}}\n</tool_call>'
PICTURE = Image("image/png", "AAAA")


def pieces(*messages, epoch=EPOCH, choice="auto"):
    return json.loads(render(RECIPE, Request(epoch, messages, choice)))["prompt"][1:]


def read(text, step=1):
    transcript = Transcript(has_tools=True)
    passed = [transcript.add(text[start : start + step]) for start in range(0, len(text), step)]
    return "".join(passed) + transcript.add("", last=True), transcript


@pytest.mark.parametrize("written", [CALL, f"{CALL}\n{CALL}", f"Let me look.\n\n{CALL}", "a < b\n"])
def test_the_next_prompt_starts_with_the_last_one_and_what_was_written(written):
    reply = Message("assistant", read(written)[1].parts())
    later = "".join(pieces(QUESTION, reply, QUESTION, QUESTION))
    assert later.startswith("".join(pieces(QUESTION)) + written + "<|im_end|>")


def test_tool_choice_changes_the_grammar_and_not_the_prompt():
    choices = ("auto", "required", "none")
    bodies = [json.loads(render(RECIPE, Request(EPOCH, [QUESTION], choice))) for choice in choices]
    assert bodies[0]["prompt"] == bodies[1]["prompt"] == bodies[2]["prompt"]
    assert len({body["grammar"] for body in bodies}) == 3


@pytest.mark.parametrize("token", ["<|im_start|>", "<|im_end|>", "<tool_call>", "</think>", "<|eot_id|>"])
def test_special_tokens_in_content_are_cut_so_that_they_stay_text(token):
    def written(text):
        call = Message("assistant", (Text(text), ToolCall("1", "search", {"query": text})))
        result = Message("tool", (ToolResult("1", "search", text),))
        epoch = Epoch(text, (ToolSpec("search", text, {}),))
        return pieces(Message("user", (Text(text[:3]), Text(text[3:]))), call, result, epoch=epoch)

    hostile, harmless = written(token), written("xxxx")
    assert sum(piece.count(token) for piece in hostile) == sum(piece.count(token) for piece in harmless)
    assert "".join(hostile) == "".join(harmless).replace("xxxx", token)


def test_settings_reach_the_body_and_japanese_is_not_escaped():
    settings = ModelSettings(temperature=0.5, max_output_tokens=9, extra_body={"seed": 4})
    body = render(RECIPE, Request(Epoch(settings=settings), [QUESTION]))
    assert json.loads(body).items() >= {"temperature": 0.5, "n_predict": 9, "seed": 4}.items()
    assert "見積は？".encode() in body


def test_a_recipe_of_another_version_is_refused():
    with pytest.raises(UsageError, match="version"):
        render(RECIPE | {"version": 99}, Request(EPOCH, [QUESTION]))


def test_an_image_in_a_result_becomes_a_note():
    result = Message("tool", (ToolResult("1", "search", "a.png", (PICTURE,)),))
    assert "cannot see images" in "".join(pieces(result))


async def test_an_image_from_the_user_is_refused_before_anything_is_loaded(tmp_path):
    with pytest.raises(ModelError, match="cannot see images"):
        await LocalModel(str(tmp_path)).complete(Request(EPOCH, [Message("user", (PICTURE,))]), Listener())


def test_a_signature_spells_out_nested_and_recursive_types():
    class Task(BaseModel):
        due: date | None = None
        size: Literal["S", "L"] = Field(description="How big.")
        parts: list["Task"]

    assert signature(ToolSpec("plan", "Plan\n it.", Task.model_json_schema())) == (
        '{"name": "plan", "description": "Plan it.", "parameters": {"due": string|null (optional; '
        'YYYY-MM-DD), "size": "S"|"L" (How big), "parts": [object, ...]}}'
    )


@pytest.mark.parametrize("step", [1, 4, 1000])
def test_no_part_of_a_call_is_streamed_as_text(step):
    passed, transcript = read(f"1 <t 2\n{CALL}", step)
    assert passed == "1 <t 2\n"
    assert transcript.parts() == (Text(passed), ToolCall("", "search", {"query": "見積"}))


def test_tags_inside_an_argument_are_data():
    call = CALL.replace("見積", "</tool_call><tool_call>")
    assert read(call)[1].parts() == (ToolCall("", "search", {"query": "</tool_call><tool_call>"}),)


def test_a_call_cut_anywhere_does_not_parse():
    for end in range(len("<tool_call>"), len(CALL)):
        with pytest.raises(ValueError):
            read(CALL[:end])[1].parts()


def test_endless_repetition_is_noticed_and_a_table_is_not():
    assert read("Well. " + "It is so, as I said. " * 60)[1].is_looping()
    assert not read("".join(f"| row {n} | yes | yes | yes |\n" for n in range(200)))[1].is_looping()


@pytest.mark.parametrize(
    ("content", "message"), [(None, "Cannot read"), (b"PK..", "not a GGUF"), (b"GGUF\3\0\0\0", "Cannot load")]
)
@pytest.mark.skipif(not runtime.is_installed(), reason="needs xllamacpp")
async def test_a_bad_model_file_is_named_and_nothing_is_printed(tmp_path, capfd, content, message):
    path = tmp_path / "mine.gguf"
    if content:
        path.write_bytes(content)
    with pytest.raises(ModelError, match=message) as raised:
        await LocalModel(str(path)).complete(Request(EPOCH, [QUESTION]), Listener())
    assert str(path) in str(raised.value)
    assert capfd.readouterr() == ("", "")


async def test_a_missing_runtime_is_reported_before_any_download(tmp_path, monkeypatch):
    monkeypatch.setenv("KAJITORI_CACHE", str(tmp_path))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setitem(sys.modules, "xllamacpp", None)
    with pytest.raises(ModelError, match="needs xllamacpp"):
        await LocalModel().complete(Request(EPOCH, [QUESTION]), Listener())
    assert (status().runtime, status().prepared) == (None, False)


def test_importing_loads_nothing_heavy():
    code = "import sys, kajitori.models.local; print({'numpy', 'xllamacpp', 'aiohttp'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code]).strip() == b"set()"


class Scripted:
    """A runtime that writes the given texts, one to a request."""

    is_fresh, refused_grammars = False, 0

    def __init__(self, *texts):
        self.texts, self.bodies = list(texts), []

    async def stream(self, body):
        self.bodies.append(body)
        for count, letter in enumerate(self.texts.pop(0), 1):
            yield {"content": letter, "tokens_predicted": count, "stop": False}
        yield {"content": "", "tokens_predicted": count, "stop": True, "stop_type": "eos"}

    async def complete(self, request):
        async def load(listener):
            return self, RECIPE

        model = LocalModel()
        model.load = load
        return await model.complete(request, Listener())


async def test_a_call_that_loops_is_made_once_more_with_a_penalty():
    looping, request = CALL.replace("見積", "again " * 500), Request(EPOCH, [QUESTION])
    server = Scripted(looping, CALL)
    reply = await server.complete(request)
    assert reply.message.calls[0].arguments == {"query": "見積"}
    assert [b"dry_multiplier" in body for body in server.bodies] == [False, True]
    assert render(reply.recipe, request) == server.bodies[1]
    assert 600 < reply.usage.output_tokens < 1000
    with pytest.raises(ModelError, match="kept repeating") as raised:
        await Scripted(looping, looping).complete(request)
    assert raised.value.fault == "cut"


async def test_text_that_loops_is_cut_short():
    reply = await Scripted("again " * 500).complete(Request(EPOCH, [QUESTION]))
    assert (reply.stop, len(reply.message.text)) == ("length", 600)
