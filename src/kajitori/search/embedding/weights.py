"""This module names the embedded encoders' files, pinned by revision and checksum."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from kajitori.core import paths
from kajitori.models.local.download import File
from kajitori.models.local.weights import Checkpoint

if TYPE_CHECKING:
    from kajitori.search.embedding.graph import Head

BUILD = "int8.1"  # raise it with any change to the graph that changes the vectors


@dataclass(frozen=True, slots=True)
class Encoder(Checkpoint):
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

        return convert(folder, target, self.head)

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
