import asyncio
import hashlib
import json
import pickle
import shutil
import sys
from dataclasses import replace
from types import SimpleNamespace

import gguf
import numpy as np
import pytest
from aiohttp import web

from kajitori.core.errors import ModelError
from kajitori.core.model import Listener
from kajitori.models.local import convert, download
from kajitori.models.local.download import File
from kajitori.models.local.weights import Checkpoint, prepare

WEIGHTS = "model.safetensors"
SHAPES = {
    "model.embed_tokens.weight": (37, 64),
    "model.layers.0.self_attn.q_proj.weight": (64, 64),
    "model.layers.0.mlp.up_proj.weight": (96, 64),
    "model.norm.weight": (64,),
}
CONFIG = {
    "model_type": "llama",
    "num_hidden_layers": 1,
    "max_position_embeddings": 128,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000,
    "vocab_size": 37,
    "bos_token_id": 3,
    "eos_token_id": 3,
}
TOKENIZER = {
    "model": {"vocab": {"a": 0, "b": 1, "ab": 2}, "merges": [["a", "b"]]},
    "added_tokens": [{"id": 3, "content": "<|im_end|>", "special": True}],
}


def values(name):
    return np.random.default_rng(len(name)).normal(size=SHAPES[name]).astype(np.float32)


def safetensors():
    header, data = {}, b""
    for name, shape in SHAPES.items():
        raw = (values(name).view(np.uint32) >> 16).astype("<u2").tobytes()
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [len(data), len(data) + len(raw)]}
        data += raw
    encoded = json.dumps(header).encode()
    return len(encoded).to_bytes(8, "little") + encoded + data


FILES = {
    "config.json": json.dumps(CONFIG).encode(),
    "tokenizer.json": json.dumps(TOKENIZER).encode(),
    WEIGHTS: safetensors(),
}
TINY = Checkpoint(
    "tests/Tiny",
    "0123456789",
    tuple(File(name, len(data), hashlib.sha256(data).hexdigest()) for name, data in FILES.items()),
    20_000,
)


class Heard(Listener):
    def __init__(self):
        self.log = []

    def notice(self, text):
        self.log.append(text)

    def progress(self, what, done, total, unit):
        self.log.append((what, done, total, unit))


class Hub:
    """Redirects as the real one does. Each order in `faults` spoils one request for the weights."""

    def __init__(self):
        self.faults, self.starts = [], []
        self.stalled, self.released = asyncio.Event(), asyncio.Event()

    async def redirect(self, request):
        raise web.HTTPFound(f"/blobs/{request.match_info['name']}")

    async def blob(self, request):
        name, start, fault = request.match_info["name"], request.http_range.start or 0, None
        if name == WEIGHTS:
            self.starts.append(start)
            fault = self.faults.pop(0) if self.faults else None
        if isinstance(fault, int):
            return web.Response(status=fault)
        start = 0 if fault == "no range" else start
        body = FILES[name][start:]
        response = web.StreamResponse(status=206 if start else 200)
        response.content_length = len(body)
        await response.prepare(request)
        if fault in ("drop", "stall"):
            await response.write(body[:10_000])
            self.stalled.set()
            await self.released.wait()
            if fault == "drop":
                request.transport.close()
                return response
            body = body[10_000:]
        await response.write(body[::-1] if fault == "corrupt" else body)
        return response


@pytest.fixture
async def hub(tmp_path, monkeypatch):
    hub, app = Hub(), web.Application()
    app.router.add_get("/tests/Tiny/resolve/0123456789/{name}", hub.redirect)
    app.router.add_get("/blobs/{name}", hub.blob)
    hub.runner = web.AppRunner(app, shutdown_timeout=0.1, handler_cancellation=True)
    await hub.runner.setup()
    await web.TCPSite(hub.runner, "127.0.0.1", 0).start()
    monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{hub.runner.addresses[0][1]}/")
    monkeypatch.setenv("KAJITORI_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    monkeypatch.setattr(download, "PAUSE_SECONDS", 0)
    monkeypatch.setattr(download, "BLOCK_BYTES", 1)
    yield hub
    await hub.runner.cleanup()


def part():
    return TINY.path.with_suffix(".download") / f"{WEIGHTS}.part"


def leave_part(content):
    part().parent.mkdir(parents=True)
    part().write_bytes(content)


async def other_process():
    """A process that prints `part` once some of the weights are on disk."""
    code = f"""
import asyncio, pickle
from kajitori.core.model import Listener
from kajitori.models.local import download, weights
download.BLOCK_BYTES = 1
class Say(Listener):
    def progress(self, what, done, total, unit):
        if done > 10_000:
            print("part", flush=True)
asyncio.run(weights.prepare(Say(), pickle.loads({pickle.dumps(TINY)!r})))
"""
    process = await asyncio.create_subprocess_exec(sys.executable, "-c", code, stdout=asyncio.subprocess.PIPE)
    assert (await process.stdout.readline()).strip() == b"part"
    return process


async def test_first_use_says_what_it_will_do_then_leaves_only_the_model(hub, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-secret")
    heard = Heard()
    path = await prepare(heard, TINY)
    assert str(path.parent) in heard.log[0]
    assert "OPENAI_API_KEY is set: --model openai/" in heard.log[0]
    assert "sk-secret" not in heard.log[0]
    assert ("Downloading Tiny", TINY.download_bytes, TINY.download_bytes, "bytes") in heard.log
    assert heard.log[-1] == ("Converting Tiny", 4, 4, "items")
    assert [file for file in path.parent.iterdir() if file.suffix != ".lock"] == [path]


async def test_conversion_in_slices_keeps_the_values_and_interleaves_rotary_rows(hub, monkeypatch):
    monkeypatch.setattr(convert, "SLICE_WEIGHTS", 5 * 64)
    reader = gguf.GGUFReader(await prepare(Listener(), TINY))
    tensors = {tensor.name: gguf.dequantize(tensor.data, tensor.tensor_type) for tensor in reader.tensors}
    embeddings, query, up, norm = map(values, SHAPES)
    order = [head + half + row for head in (0, 32) for row in range(16) for half in (0, 16)]
    np.testing.assert_allclose(tensors["token_embd.weight"], embeddings, atol=0.05)
    np.testing.assert_allclose(tensors["blk.0.attn_q.weight"], query[order], atol=0.5)
    np.testing.assert_allclose(tensors["blk.0.ffn_up.weight"], up, atol=0.5)
    np.testing.assert_allclose(tensors["output_norm.weight"], norm, rtol=0.01)
    assert reader.fields["tokenizer.ggml.tokens"].contents()[:4] == ["a", "b", "ab", "<|im_end|>"]


async def test_offline_refuses_the_download_but_not_a_prepared_model(hub, monkeypatch):
    with monkeypatch.context() as offline:
        offline.setenv("HF_HUB_OFFLINE", "1")
        with pytest.raises(ModelError, match="HF_HUB_OFFLINE"):
            await prepare(Listener(), TINY)
    assert hub.starts == []
    await prepare(Listener(), TINY)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert await prepare(Listener(), TINY) == TINY.path
    assert hub.starts == [0]


async def test_a_dropped_connection_continues_where_it_broke(hub):
    class Release(Listener):
        def progress(self, what, done, total, unit):
            if done > 10_000:
                hub.released.set()

    hub.faults = ["drop", 503]
    assert (await prepare(Release(), TINY)).exists()
    assert hub.starts == [0, 10_000, 10_000]


async def test_a_server_that_ignores_the_range_starts_the_file_again(hub):
    leave_part(FILES[WEIGHTS][:500])
    hub.faults = ["no range"]
    assert (await prepare(Listener(), TINY)).exists()
    assert hub.starts == [500]


async def test_a_corrupt_download_is_discarded(hub):
    hub.faults = ["corrupt"]
    with pytest.raises(ModelError, match="checksum"):
        await prepare(Listener(), TINY)
    assert not TINY.path.exists()
    assert not part().exists()


async def test_damage_left_by_an_earlier_run_is_repaired(hub):
    leave_part(bytes(500))
    assert (await prepare(Listener(), TINY)).exists()
    assert hub.starts == [500, 0]


async def test_a_refusal_is_not_retried(hub):
    hub.faults = [403]
    with pytest.raises(ModelError, match="HTTP 403"):
        await prepare(Listener(), TINY)
    assert hub.starts == [0]


async def test_a_hub_that_keeps_failing_is_named_with_what_to_do(hub):
    hub.faults = [502] * 9
    with pytest.raises(ModelError, match=r"127\.0\.0\.1.*HF_ENDPOINT"):
        await prepare(Listener(), TINY)
    assert len(hub.starts) == 3


async def test_a_full_disk_is_found_before_the_download(hub, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=10**9))
    with pytest.raises(ModelError, match=r"needs 2\.0 GB .* 1\.0 GB free"):
        await prepare(Listener(), replace(TINY, size=2 * 10**9))
    assert hub.starts == []


@pytest.mark.parametrize("stage", ["Downloading", "Converting"])
async def test_a_cancel_leaves_no_model_and_the_next_run_finishes(hub, stage):
    class Cancel(Listener):
        def progress(self, what, done, total, unit):
            if what.startswith(stage) and (unit == "items" or done > 10_000):
                task.cancel()

    hub.faults = ["stall"] if stage == "Downloading" else []
    task = asyncio.create_task(prepare(Cancel(), TINY))
    with pytest.raises(asyncio.CancelledError):
        await task
    assert not TINY.path.exists()
    assert (await prepare(Listener(), TINY)).exists()
    assert hub.starts == ([0, 10_000] if stage == "Downloading" else [0])


async def test_a_killed_process_leaves_its_bytes_and_no_lock(hub):
    hub.faults = ["stall"]
    process = await other_process()
    process.kill()
    await process.communicate()
    assert (await prepare(Listener(), TINY)).exists()
    assert hub.starts[1] > 0


async def test_two_processes_download_once(hub):
    class Waiting(Listener):
        def notice(self, text):
            assert "Waiting" in text
            hub.released.set()

    hub.faults = ["stall"]
    process = await other_process()
    assert (await prepare(Waiting(), TINY)).exists()
    await process.communicate()
    assert (process.returncode, hub.starts) == (0, [0])
