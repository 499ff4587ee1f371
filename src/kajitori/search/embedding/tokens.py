"""This module loads an encoder's tokenizer, kept inside its ONNX file."""

from __future__ import annotations

import base64
from collections.abc import Callable, Mapping
from pathlib import Path

Encode = Callable[[list[str]], tuple[list[int], list[int]]]
"""From a text, or a pair of texts, to token ids and the segment of each."""

_START, _END, _UNKNOWN = 0, 2, 3  # XLM-RoBERTa's ids. Its others are SentencePiece's plus one


def packed(folder: Path) -> dict[str, str]:
    if (pieces := folder / "sentencepiece.bpe.model").exists():
        return {"sentencepiece": base64.b64encode(pieces.read_bytes()).decode()}
    return {"tokenizer": (folder / "tokenizer.json").read_text("utf-8")}


def unpacked(properties: Mapping[str, str], limit: int) -> Encode:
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


def _sentencepiece(model: bytes, limit: int) -> Encode:
    """Returns a SentencePiece tokenizer.
    `tokenizers` gives the same ids, but takes 330 MB for this vocabulary where SentencePiece takes 80."""
    from sentencepiece import SentencePieceProcessor

    processor = SentencePieceProcessor(model_proto=model)

    def encode(texts: list[str]) -> tuple[list[int], list[int]]:
        pieces = processor.encode(texts[0])[: limit - 2]
        ids = [_START, *(piece + 1 if piece else _UNKNOWN for piece in pieces), _END]
        return ids, [0] * len(ids)

    return encode
