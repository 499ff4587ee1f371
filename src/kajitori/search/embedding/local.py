"""This module runs the embedded embedding model and reranker, on onnxruntime. Each is loaded once, when first used."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from kajitori.core.errors import ModelError
from kajitori.core.model import Listener
from kajitori.core.text import mend, shorten
from kajitori.core.threads import in_thread
from kajitori.models.local import weights
from kajitori.search.embedding import tokens
from kajitori.search.embedding.protocols import listed, normalised
from kajitori.search.embedding.weights import BUILD, EMBEDDER, RERANKER, Encoder

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

THRESHOLD = 0.72  # its cosines are high: unrelated texts get about 0.6
_AT_ONCE = 8  # a cancelled call runs on for no more texts than this
_CHARS_PER_TOKEN = 16  # more than any token has, so that cutting a text first changes nothing

_loaded: dict[Path, _Runtime] = {}
_loading = threading.Lock()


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
        self._encode = tokens.unpacked(self._session.get_modelmeta().custom_metadata_map, encoder.tokens)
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

    def __init__(self, encoder: Encoder = EMBEDDER, threshold: float = THRESHOLD) -> None:
        super().__init__(encoder)
        self.threshold = threshold

    async def embed(self, texts: Sequence[str], *, query: bool = False) -> NDArray[np.float32]:
        return normalised(await self._outputs([(text,) for text in listed(texts)]))


class LocalReranker(_Local):
    """`LocalReranker` is the embedded reranker, for English only.
    A score is a logit: above zero, the passage more likely answers than not."""

    def __init__(self, encoder: Encoder = RERANKER) -> None:
        super().__init__(encoder)

    async def scores(self, query: str, texts: Sequence[str]) -> list[float]:
        return [float(row[0]) for row in await self._outputs([(query, text) for text in listed(texts)])]
