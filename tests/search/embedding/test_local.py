import asyncio
import hashlib
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from kajitori.core.errors import ModelError, UsageError
from kajitori.core.model import Listener
from kajitori.models.local.download import File
from kajitori.search.embedding import local, resolve, resolve_reranker
from kajitori.search.embedding.local import Encoder

WORDS = ["[UNK]", "red", "green", "blue"]
WIDTH, HEADS = 32, 4


@pytest.fixture
def cache():
    """The folder's fixture of this name would hide the real weights from `local_model` tests."""


def tensors():
    random = np.random.default_rng(0)
    shapes = {f"embeddings.{kind}_embeddings": (8, WIDTH) for kind in ("word", "position", "token_type")}
    dense = ["attention.self.query", "attention.self.key", "attention.self.value", "attention.output.dense"]
    shapes |= {f"encoder.layer.0.{n}": (WIDTH, WIDTH) for n in [*dense, "intermediate.dense", "output.dense"]}
    norms = ["embeddings", "encoder.layer.0.attention.output", "encoder.layer.0.output"]
    shapes |= {f"{name}.LayerNorm": (WIDTH,) for name in norms}
    return {
        f"{name}.{part}": random.normal(len(shape) == 1 and part == "weight", 0.2, size).astype("<f4")
        for name, shape in shapes.items()
        for part, size in (("weight", shape), ("bias", shape[:1]))
    }


def reference(ids):
    """The encoder in plain floating point, with RoBERTa's positions."""
    w = tensors()

    def dense(x, name):
        return x @ w[f"encoder.layer.0.{name}.weight"].T + w[f"encoder.layer.0.{name}.bias"]

    def norm(x, name):
        x = (x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True)
        return x * w[f"{name}.LayerNorm.weight"] + w[f"{name}.LayerNorm.bias"]

    x = w["embeddings.word_embeddings.weight"][ids] + w["embeddings.token_type_embeddings.weight"][0]
    x = norm(x + w["embeddings.position_embeddings.weight"][2 : 2 + len(ids)], "embeddings")
    q, k, v = (
        dense(x, f"attention.self.{n}").reshape(len(ids), HEADS, -1).swapaxes(0, 1)
        for n in ("query", "key", "value")
    )
    weights = np.exp(q @ k.swapaxes(1, 2) / np.sqrt(WIDTH / HEADS))
    mixed = (weights / weights.sum(-1, keepdims=True) @ v).swapaxes(0, 1).reshape(len(ids), -1)
    x = norm(x + dense(mixed, "attention.output.dense"), "encoder.layer.0.attention.output")
    inner = dense(x, "intermediate.dense")
    inner *= 0.5 * (1 + np.tanh(0.79788 * (inner + 0.044715 * inner**3)))
    first = norm(x + dense(inner, "output.dense"), "encoder.layer.0.output")[0]
    return first / np.linalg.norm(first)


def published():
    header, data = {}, b""
    for name, value in tensors().items():
        header[name] = {"dtype": "F32", "shape": value.shape, "data_offsets": [len(data), 0]}
        data += value.tobytes()
    head = json.dumps(header).encode()
    config = {"model_type": "xlm-roberta", "pad_token_id": 1, "num_hidden_layers": 1}
    config |= {"num_attention_heads": HEADS, "layer_norm_eps": 1e-12}
    model = {"type": "WordLevel", "unk_token": "[UNK]", "vocab": {word: n for n, word in enumerate(WORDS)}}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "Whitespace"},
        "model": model,
    }
    return {
        "config.json": json.dumps(config).encode(),
        "tokenizer.json": json.dumps(tokenizer).encode(),
        "model.safetensors": len(head).to_bytes(8, "little") + head + data,
    }


@pytest.fixture
async def tiny(monkeypatch):
    """A one-layer model, and a hub of our own that serves `tiny.files`."""
    if not local.is_installed():
        pytest.skip("needs onnxruntime")
    files = published()
    pins = tuple(File(name, len(data), hashlib.sha256(data).hexdigest()) for name, data in files.items())
    embedder = local.LocalEmbedder(Encoder("tests/tiny", "0123456789", pins, 1, head="vector", tokens=5))
    embedder.files = files

    async def send(request):
        body = files.get(request.match_info["name"])
        return web.Response(body=body, status=200 if body else 403)

    app = web.Application()
    app.router.add_get("/tests/tiny/resolve/0123456789/{name}", send)
    async with TestServer(app) as hub:
        monkeypatch.setenv("HF_ENDPOINT", str(hub.make_url("")))
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        yield embedder


@pytest.mark.slow
async def test_the_converted_model_agrees_with_the_published_weights(tiny):
    notices, listener = [], Listener()
    listener.notice = notices.append
    assert not tiny.is_ready()
    await tiny.prepare(listener)
    assert tiny.is_ready()
    assert "First use of the search model: downloading 0 MB of tests/tiny" in notices[0]
    vectors = await tiny.embed(["red green blue", "blue red", "green " * 100_000])
    assert vectors.dtype == np.float32
    for vector, ids in zip(vectors, ([1, 2, 3], [3, 1], [2] * 5), strict=True):
        assert vector @ reference(ids) == pytest.approx(1, abs=0.002)


async def test_a_vector_is_the_same_in_any_batch_loop_or_thread(tiny):
    await tiny.prepare()
    texts = ["red", "green blue", "blue \ud800 red"] * 7
    with ThreadPoolExecutor(4) as pool:
        alone = list(pool.map(lambda text: asyncio.run(tiny.embed([text]))[0], texts))
    assert np.array_equal(await tiny.embed(texts), alone)
    assert len(await tiny.embed([])) == 0
    with pytest.raises(UsageError, match="list of strings"):
        await tiny.embed("red")


async def test_embedding_never_downloads(tiny):
    with pytest.raises(ModelError, match="not downloaded"):
        await tiny.embed(["red"])


@pytest.mark.parametrize(
    ("body", "cause"), [(None, "HTTP 403.*KAJITORI_EMBEDDINGS=none"), (bytes.upper, "pinned checksum")]
)
async def test_a_failed_download_leaves_no_model(tiny, body, cause):
    tiny.files["config.json"] = body and body(tiny.files["config.json"])
    with pytest.raises(ModelError, match=cause):
        await tiny.prepare()
    assert not tiny.is_ready()


async def test_a_damaged_file_is_named(tiny):
    await tiny.prepare()
    tiny._encoder.path.write_bytes(b"not a model")
    with pytest.raises(ModelError, match=r"tiny-01234567.*Delete the file"):
        await tiny.embed(["red"])


async def test_a_platform_without_the_runtime_is_told_before_any_download(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert not resolve("local").is_ready()
    with pytest.raises(ModelError, match="needs onnxruntime"):
        await resolve("local").prepare()


def test_naming_a_model_loads_no_runtime():
    code = (
        "import sys; from kajitori.search.embedding import resolve; resolve('local').is_ready();"
        "print(*{'numpy', 'onnx', 'onnxruntime', 'aiohttp'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code]).strip() == b""


def prepared(model):
    if not model.is_ready():
        pytest.skip("needs `python -m kajitori.search.embedding --reranker`")
    return model


@pytest.mark.local_model
async def test_the_embedded_model_matches_meaning_across_languages():
    model = prepared(resolve("local"))
    passages = await model.embed(["サイト改修のお見積もりは150万円です。", "Our cat sleeps all day.", ""])
    asked = ["How much is the estimate for the website renovation?", "猫は一日中寝ていますか", "Explain TCP."]
    cosines = await model.embed(asked, query=True) @ passages.T
    assert (cosines[:, :2] >= model.threshold).tolist() == [[True, False], [False, True], [False, False]]
    assert np.allclose(np.linalg.norm(passages, axis=1), 1)


@pytest.mark.local_model
async def test_the_reranker_gives_the_scores_on_its_model_card():
    texts = [
        "Berlin had a population of 3,520,031 registered inhabitants in an area of 891.82 square kilometers.",
        "Berlin is well known for its museums.",
        "word " * 5_000,
    ]
    scores = await prepared(resolve_reranker("local")).scores("How many people live in Berlin?", texts)
    assert scores[:2] == pytest.approx([8.607, -4.320], abs=0.3)
    assert scores[2] < 0
