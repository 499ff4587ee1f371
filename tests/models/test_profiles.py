"""A profile follows a model's size, a user can set its numbers, and few files ask whether a model is small."""

import ast
import json
from pathlib import Path

import gguf
import numpy as np
import pytest

import kajitori
from kajitori import Agent, Files, Gate, Profile, UsageError
from kajitori.models import resolve
from kajitori.testing import call, faults
from tests.helpers import events_of

RELEASED = {
    "result_tokens": 550,
    "small": True,
    "window": 16_384,
    "cache_minimum": 0,
    "cache_read": 0.0,
    "cache_write": 1.0,
}


def test_at_most_four_files_outside_the_apps_read_the_flag():
    root = Path(kajitori.__file__).parent
    sources = {file.relative_to(root): file.read_text(encoding="utf-8") for file in root.rglob("*.py")}
    readers = [
        file
        for file, text in sources.items()
        if file.parts[0] != "apps"
        and ".small" in text
        and any(
            isinstance(node, ast.Attribute) and node.attr == "small" for node in ast.walk(ast.parse(text))
        )
    ]
    assert 0 < len(readers) <= 4, readers


@pytest.mark.parametrize(("small", "sizes"), [(True, (2_000, 600)), (False, (60_000, None))])
def test_a_released_profile_keeps_its_meaning_and_its_json(small, sizes):
    profile = Profile(**RELEASED | {"small": small})
    assert (profile.read_tokens, profile.write_tokens) == sizes
    assert profile.to_data() == RELEASED | {"small": small}


def test_speeds_are_apart_from_the_flag_and_are_recorded():
    fast, slow = Profile(small=True, read_speed=900, write_speed=60), Profile(read_speed=1, write_speed=1)
    assert (fast.read_tokens, fast.write_tokens, fast.reads_slowly) == (60_000, None, False)
    assert (slow.read_tokens, slow.write_tokens, slow.reads_slowly) == (1_000, 400, True)
    assert [Profile(**each.to_data()) for each in (fast, slow)] == [fast, slow]


@pytest.mark.parametrize("name", ["local", "local/smollm2-360m", "ollama/qwen3:4b", "openai/gpt-5.5"])
def test_a_model_string_sets_the_numbers_of_any_model(name):
    model = resolve(f"{name}?small=false&result_tokens=3000&read_speed=50.5")
    assert (model.profile.small, model.profile.result_tokens, model.profile.read_tokens) == (
        False,
        3_000,
        5_050,
    )
    assert resolve(model.name).profile == model.profile


@pytest.mark.parametrize(
    "suffix", ["smal=true", "small=1", "window=0", "read_speed=0", "read_speed=fast", "window=", "small"]
)
def test_a_wrong_field_in_a_model_string_is_refused(suffix):
    with pytest.raises(UsageError, match=suffix.partition("=")[0]):
        resolve(f"local?{suffix}")


@pytest.mark.parametrize(
    ("tag", "small"),
    [
        ("smollm:135m", True),
        ("qwen2.5:0.5b-instruct-q4_0", True),
        ("qwen3:30b-a3b", False),
        ("phi-3b", False),
    ],
)
def test_an_ollama_tag_states_the_size(tag, small):
    assert resolve(f"ollama/{tag}").profile.small is small


def write_gguf(path, parameters, files=1):
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_token_list(["a", "見積"])
    writer.add_token_scores([0.0, 1.0])
    writer.add_uint16("split.count", files)
    for name in ("first", "second"):
        writer.add_tensor_info(name, (parameters // 2_000, 1_000), np.dtype(np.float16), parameters)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()


@pytest.mark.parametrize(
    ("billions", "files", "small", "is_slow"),
    [(1, 1, True, True), (8, 1, False, True), (72, 1, False, False), (4, 18, False, False)],
)
def test_a_gguf_file_is_as_small_as_its_header_says(tmp_path, billions, files, small, is_slow):
    write_gguf(tmp_path / "m.gguf", billions * 10**9, files)
    profile = resolve(f"local/{tmp_path / 'm.gguf'}").profile
    assert (profile.small, profile.reads_slowly) == (small, is_slow)


@pytest.mark.parametrize("content", [b"", b"GGUF", b"GGUF\3\0\0\0" + b"\xff" * 64])
def test_a_broken_gguf_file_has_the_profile_of_the_embedded_model(tmp_path, content):
    (tmp_path / "m.gguf").write_bytes(content)
    assert resolve(f"local/{tmp_path / 'm.gguf'}").profile == resolve("local").profile


def report_size(monkeypatch, parameters):
    shown = json.dumps({"model_info": {"general.parameter_count": parameters}}).encode()
    monkeypatch.setattr("kajitori.testing.server._ollama_show", lambda: faults.raw(shown))


@pytest.mark.parametrize(("parameters", "searches"), [(135 * 10**6, 1), (72 * 10**9, 0)])
async def test_a_model_is_led_by_the_size_that_ollama_reports(
    serve, monkeypatch, tmp_path, parameters, searches
):
    report_size(monkeypatch, parameters)
    serve("Done.", window=4_096, truncates=True)
    run = await Agent(model="ollama/mine", use=[Files(tmp_path)]).run("What is the hotel limit?")
    assert len(await events_of(run.id, "tool.finished")) == searches
    assert (await events_of(run.id, "run.started"))[0].data["profile"]["small"] is bool(searches)


async def test_a_resumed_run_keeps_the_profile_that_it_began_with(serve, monkeypatch, tmp_path):
    def agent():
        return Agent(model="ollama/mine", use=[Files(tmp_path), Gate(ask="list_files")])

    serve(call("list_files"), "Done.", window=4_096, truncates=True)
    run = await agent().run("What is the hotel limit?")
    report_size(monkeypatch, 135 * 10**6)
    assert (await agent().resume(run.id, "approve")).status == "completed"
    assert [event.data["name"] for event in await events_of(run.id, "tool.finished")] == ["list_files"]
