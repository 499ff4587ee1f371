"""This package turns text into vectors, with an embedded multilingual model or any OpenAI-compatible endpoint."""

from __future__ import annotations

import os

from kajitori.core.errors import UsageError
from kajitori.search.embedding.protocols import Embedder, Reranker

__all__ = ["Embedder", "Reranker", "resolve", "resolve_reranker"]


VARIABLE = "KAJITORI_EMBEDDINGS"
_HOSTS = ("openai", "ollama", "azure", "google", "openrouter")
_FORMS = (
    "local, none, openai/<model>, ollama/<model>, azure/<deployment>, google/<model> or openrouter/<model>"
)


def resolve(spec: str | Embedder | None = None) -> Embedder | None:
    """Returns the model that a string names, or None for words alone. No string means `KAJITORI_EMBEDDINGS`, then
    `local`: a key alone never sends text out."""
    where = ""
    if spec is None:
        spec, where = os.environ.get(VARIABLE, "").strip() or "local", f" in {VARIABLE}"
    if not isinstance(spec, str):
        if isinstance(spec, type) or not hasattr(spec, "embed"):
            raise UsageError(f"{spec!r} is not an embedding model. Give an Embedder or one of {_FORMS}.")
        return spec
    prefix, slash, model = spec.strip().partition("/")
    prefix = prefix.lower()
    if prefix == "none" and not slash:
        return None
    if prefix == "local" and not slash:
        from kajitori.search.embedding.local import LocalEmbedder

        return LocalEmbedder()
    if prefix not in _HOSTS or not model.strip("/") or len(model.split()) != 1:
        raise UsageError(f"Unknown embedding model {spec!r}{where}. Write one of {_FORMS}.")
    from kajitori.search.embedding.hosted import HostedEmbedder

    return HostedEmbedder(prefix, model)


def resolve_reranker(spec: str | Reranker | None = None) -> Reranker | None:
    """Returns the reranker that a string names. `local` is for English only. None and `none` mean no reranking."""
    if spec is None or spec == "none":
        return None
    if spec == "local":
        from kajitori.search.embedding.local import LocalReranker

        return LocalReranker()
    if isinstance(spec, str | type) or not hasattr(spec, "scores"):
        raise UsageError(f"{spec!r} is not a reranker. Give a Reranker, 'local' (English only) or None.")
    return spec
