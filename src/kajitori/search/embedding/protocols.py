"""This module defines what search asks of an embedding model and of a reranker, from any loop and any thread."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol

from kajitori.core.errors import UsageError
from kajitori.core.model import Listener

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray


class Embedder(Protocol):
    """`Embedder` turns texts into vectors. Making one needs no key, network or download.
    Its methods fail with `ModelError`."""

    @property
    def name(self) -> str:
        """Returns the model, and all else that changes its vectors. Vectors of two names are never compared."""

    @property
    def threshold(self) -> float:
        """Returns the cosine to a query from which a passage counts as relevant."""

    def is_ready(self) -> bool:
        """Returns whether `embed` works with no download."""

    async def prepare(self, listener: Listener | None = None) -> None:
        """Downloads what is missing, saying its size first."""

    async def embed(self, texts: Sequence[str], *, query: bool = False) -> NDArray[np.float32]:
        """Returns a row of length one for each text. What a text holds past the model's window is left out."""


class Reranker(Protocol):
    """`Reranker` reads a query and a passage together, which is slower than comparing their vectors, and sharper."""

    def is_ready(self) -> bool: ...

    async def prepare(self, listener: Listener | None = None) -> None: ...

    async def scores(self, query: str, texts: Sequence[str]) -> list[float]:
        """Returns a score for each text. Higher is better, on a scale of the model's own."""


def listed(texts: Sequence[str]) -> list[str]:
    items = list(texts)
    if isinstance(texts, str) or not all(isinstance(text, str) for text in items):
        raise UsageError("Give a list of strings, such as [text].")
    return items


def normalised(rows: Sequence[Any] | NDArray[np.float32]) -> NDArray[np.float32]:
    import numpy as np

    if not len(rows):
        return np.zeros((0, 0), np.float32)
    matrix = np.array(rows, np.float32)
    matrix /= np.maximum(np.linalg.norm(matrix, axis=1, keepdims=True), 1e-12)
    return matrix
