"""This module runs the embedded embedding model and reranker on onnxruntime.

Their files are pinned by revision and checksum, and each is loaded once, when first used.
"""

from __future__ import annotations

import base64
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from kajitori.core import paths
from kajitori.core.errors import ModelError
from kajitori.core.model import Listener
from kajitori.core.text import mend, shorten
from kajitori.core.threads import in_thread
from kajitori.models.local import weights
from kajitori.models.local.download import File
from kajitori.search.embedding.protocols import listed, normalised

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from kajitori.search.embedding.graph import Head

BUILD = "int8.1"  # raise it with any change to the graph that changes the vectors
_AT_ONCE = 8  # a cancelled call runs on for no more texts than this
_CHARS_PER_TOKEN = 16  # more than any token has, so that cutting a text first changes nothing
_START, _END, _UNKNOWN = 0, 2, 3  # XLM-RoBERTa's ids. Its others are SentencePiece's plus one

_Encode = Callable[[list[str]], tuple[list[int], list[int]]]  # from a text or a pair, to ids and segments
_loaded: dict[Path, _Runtime] = {}
_loading = threading.Lock()


@dataclass(frozen=True, slots=True)
class Encoder(weights.Checkpoint):
    """An `Encoder` is a checkpoint that reads the first `tokens` of a text."""

    head: Head
    tokens: int

    role: ClassVar[str] = "search model"
    instead: ClassVar[str] = "set KAJITORI_EMBEDDINGS=none to search by words alone"

    @property
    def path(self) -> Path:
        return paths.cache() / "models" / f"{self.name}-{self.revision[:8]}-{BUILD}.onnx"

    def convert(self, folder: Path, target: Path) -> Iterator[tuple[int, int]]:
        from kajitori.search.embedding.graph import convert

        # The tokenizer goes inside: one file appears whole or not at all, which two would not.
        return convert(folder, target, self.head, _packed_tokenizer(folder))

    def hints(self) -> list[str]:
        return []


@dataclass(frozen=True, slots=True)
class CrossEncoder(Encoder):
    role: ClassVar[str] = "reranker"
    instead: ClassVar[str] = "search without reranking"


EMBEDDER = Encoder(
    "ibm-granite/granite-embedding-107m-multilingual",
    "d6cffd338414d6a1c1f5decfad5fec62eebc90d5",
    (
        File("config.json", 697, "aa3b6a5d1d6efeacdb844fb8ba773556463af2195003ad5e70a6f014d11be9cf"),
        File(
            "sentencepiece.bpe.model",
            5069051,
            "cfc8146abe2a0488e9e2a0c56de7952f7c11ab059eca145a0a727afce0db2865",
        ),
        File(
            "model.safetensors", 214000232, "ae6f20cc5dc433041118c900b652d87532e1335dade78c37765f0b94d1161283"
        ),
    ),
    116_000_000,
    head="vector",
    tokens=512,
)
RERANKER = CrossEncoder(
    "cross-encoder/ms-marco-MiniLM-L6-v2",
    "233902d25c440f23af6f7d6e94d2946bac0bee0a",
    (
        File("config.json", 794, "380e02c93f431831be65d99a4e7e5f67c133985bf2e77d9d4eba46847190bacc"),
        File("tokenizer.json", 711396, "d241a60d5e8f04cc1b2b3e9ef7a4921b27bf526d9f6050ab90f9267a1f9e5c66"),
        File(
            "model.safetensors", 90870598, "821d1aa69520101d6e0737f78a042ae25b19e5cb9160701909d10434f4aeb0ae"
        ),
    ),
    25_000_000,
    head="score",
    tokens=512,
)


def is_installed() -> bool:
    return all(find_spec(name) for name in ("onnxruntime", "onnx", "sentencepiece", "tokenizers"))


class _Runtime:
    def __init__(self, encoder: Encoder) -> None:
        import onnxruntime

        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        # Idle workers would otherwise spin on the cores that the language model needs.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        self._session = onnxruntime.InferenceSession(str(encoder.path), options, ["CPUExecutionProvider"])
        self._encode = _tokenizer(self._session.get_modelmeta().custom_metadata_map, encoder.tokens)
        self._chars = encoder.tokens * _CHARS_PER_TOKEN

    def run(self, texts: tuple[str, ...]) -> NDArray[np.float32]:
        """Returns the model's output for a text, or for a pair of them."""
        import numpy as np

        ids, types = self._encode([mend(text[: self._chars]) for text in texts])
        inputs = {"ids": np.array([ids], np.int64), "types": np.array([types], np.int64)}
        return np.asarray(self._session.run(None, inputs)[0][0], np.float32)


def _run(encoder: Encoder, inputs: Sequence[tuple[str, ...]]) -> list[NDArray[np.float32]]:
    path = encoder.path
    with _loading:
        if path not in _loaded:
            try:
                _loaded[path] = _Runtime(encoder)
            except Exception as error:  # onnxruntime's errors have no base of their own
                raise ModelError(
                    f"Cannot load the {encoder.role} from {path}: {shorten(str(error), 200)}. "
                    f"Delete the file to have it prepared again, or {encoder.instead}."
                ) from error
    return [_loaded[path].run(texts) for texts in inputs]


class _Local:
    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder
        self.name = f"{encoder.repository}@{encoder.revision[:8]}/{BUILD}/{encoder.tokens}"

    def is_ready(self) -> bool:
        return self._encoder.path.exists() and is_installed()

    async def prepare(self, listener: Listener | None = None) -> None:
        self._check_runtime()
        await weights.prepare(listener or Listener(), self._encoder)

    def _check_runtime(self) -> None:
        if not is_installed():
            raise ModelError(
                f"The {self._encoder.role} needs onnxruntime, onnx, sentencepiece and tokenizers, which a "
                f"plain install leaves out on this platform. Install them, or {self._encoder.instead}."
            )

    async def _outputs(self, inputs: Sequence[tuple[str, ...]]) -> list[NDArray[np.float32]]:
        if not self.is_ready():
            self._check_runtime()
            raise ModelError(
                f"The {self._encoder.role} is not downloaded. Await its prepare(), or run "
                f"`python -m kajitori.search.embedding{' --reranker' * (self._encoder.head == 'score')}`."
            )
        outputs = []
        for start in range(0, len(inputs), _AT_ONCE):
            outputs += await in_thread(_run, self._encoder, inputs[start : start + _AT_ONCE])
        return outputs


class LocalEmbedder(_Local):
    """`LocalEmbedder` is the embedded multilingual model. It downloads only in `prepare`."""

    threshold = 0.72  # its cosines are high: unrelated texts get about 0.6

    def __init__(self, encoder: Encoder = EMBEDDER) -> None:
        super().__init__(encoder)

    async def embed(self, texts: Sequence[str], *, query: bool = False) -> NDArray[np.float32]:
        return normalised(await self._outputs([(text,) for text in listed(texts)]))


class LocalReranker(_Local):
    """`LocalReranker` is the embedded reranker, for English only.
    A score is a logit: above zero, the passage more likely answers than not."""

    def __init__(self, encoder: Encoder = RERANKER) -> None:
        super().__init__(encoder)

    async def scores(self, query: str, texts: Sequence[str]) -> list[float]:
        return [float(row[0]) for row in await self._outputs([(query, text) for text in listed(texts)])]


def _packed_tokenizer(folder: Path) -> dict[str, str]:
    if (pieces := folder / "sentencepiece.bpe.model").exists():
        return {"sentencepiece": base64.b64encode(pieces.read_bytes()).decode()}
    return {"tokenizer": (folder / "tokenizer.json").read_text("utf-8")}


def _tokenizer(properties: Mapping[str, str], limit: int) -> _Encode:
    if "sentencepiece" in properties:
        return _sentencepiece(base64.b64decode(properties["sentencepiece"]), limit)
    from tokenizers import Tokenizer, Truncation

    tokenizer, truncation = Tokenizer.from_str(properties["tokenizer"]).compile(), Truncation(limit)

    def encode(texts: list[str]) -> tuple[list[int], list[int]]:
        found = tokenizer.encode(
            texts if len(texts) > 1 else texts[0],
            encode_special_tokens=True,  # `[SEP]` in a document is text
            padding=None,
            truncation=truncation,
        )
        return found.ids, found.type_ids

    return encode


def _sentencepiece(model: bytes, limit: int) -> _Encode:
    """Returns a SentencePiece tokenizer, which takes 80 MB here. `tokenizers` gives the same ids, but takes 330."""
    from sentencepiece import SentencePieceProcessor

    processor = SentencePieceProcessor(model_proto=model)

    def encode(texts: list[str]) -> tuple[list[int], list[int]]:
        pieces = processor.encode(texts[0])[: limit - 2]
        ids = [_START, *(piece + 1 if piece else _UNKNOWN for piece in pieces), _END]
        return ids, [0] * len(ids)

    return encode
