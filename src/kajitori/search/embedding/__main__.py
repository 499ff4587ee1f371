"""`python -m kajitori.search.embedding` prepares the embedded search model ahead of its first use."""

from __future__ import annotations

import argparse
import asyncio
import sys

from kajitori.core.errors import KajitoriError
from kajitori.models.local.__main__ import BuildLog
from kajitori.search.embedding.local import EMBEDDER, RERANKER, LocalEmbedder, LocalReranker


async def _prepare(reranker: bool) -> None:
    await LocalEmbedder().prepare(BuildLog())
    print(EMBEDDER.path)
    if reranker:
        await LocalReranker().prepare(BuildLog())
        print(RERANKER.path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m kajitori.search.embedding", description=__doc__)
    parser.add_argument("--reranker", action="store_true", help="prepare the English reranker too")
    try:
        asyncio.run(_prepare(parser.parse_args().reranker))
    except KajitoriError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(130)
