"""What a hosted model's name tells of its prompt cache and its window.

The ratios repeat genai-prices, which takes too long to load before every run. A test compares the two.
"""

from __future__ import annotations

import re

from kajitori.core.model import Profile
from kajitori.models.wire import caching
from kajitori.models.wire.quirks import claude_version, family_of, version_of
from kajitori.models.wire.recipe import Recipe

# In each table, the first pattern that is found in the name counts.
_CLAUDE_MINIMUMS = (
    (r"opus-4[-.][56](?!\d)|haiku-4", 4_096),
    (r"opus-4[-.]7(?!\d)|mythos-preview|3(?:[-.]5)?-haiku", 2_048),
    (r"sonnet-5(?![-.]\d(?!\d))", 1_024),
    (r"claude-[a-z]+-[5-9]", 512),
)
_CLAUDE_READS = ((r"(?:fable|mythos)-5[-.]\d(?!\d)", 0.025), (r"(?:opus|sonnet)-5[-.]5(?!\d)", 0.05))
_OTHER_MINIMUMS = ((r"^gemini-2", 2_048), (r"^gemini-", 4_096), (r"^deepseek", 64))
_OTHER_READS = (
    (r"^(?:gpt-[\d.]+|o\d)-pro|^gpt-3|^gpt-4(?:-|$)", 1.0),
    (r"^(?:gpt-4o|gpt-4\.5|o1|o3-mini|gpt-oss)", 0.5),
    (r"^(?:gpt-4\.1|o3|o4|codex-mini|gemini-2\.0|grok)", 0.25),
    (r"^(?:gpt-6\.\d|gemini-4)", 0.05),
    (r"^deepseek-v4-pro", 0.033),
    (r"^deepseek-(?:v4-)?flash", 0.02),
)
# The total that OpenAI publishes keeps 128,000 tokens for the reply, however short that is.
_GPT_INPUT_LIMITS = {400_000: 272_000, 1_000_000: 922_000, 1_050_000: 922_000}
_CLAUDE_WINDOW_WITHOUT_BETA = 200_000


def of(recipe: Recipe) -> Profile:
    """An unknown name gets the commonest terms of its format."""
    family = family_of(recipe.model)
    if caching.takes_breakpoints(recipe):
        return Profile(
            cache_minimum=int(_find(_CLAUDE_MINIMUMS, family, 1_024)),
            cache_read=_find(_CLAUDE_READS, family, 0.1),
            cache_write=1.25,
        )
    if "claude" in family:  # it caches nothing without breakpoints
        return Profile(cache_read=1.0, cache_write=1.0)
    return Profile(
        cache_minimum=int(_find(_OTHER_MINIMUMS, family, 1_024)),
        cache_read=_find(_OTHER_READS, family, 0.1),
        cache_write=1.25 if (version_of("^gpt-", family) or (0, 0)) >= (5, 6) else 1.0,
    )


def _find(table: tuple[tuple[str, float], ...], family: str, otherwise: float) -> float:
    return next((value for pattern, value in table if re.search(pattern, family)), otherwise)


def parameters_in_tag(model: str) -> float | None:
    """Returns the size that an Ollama tag states, as in `smollm:135m` or `qwen2.5:72b-instruct`."""
    size = re.search(r"(?:^|-)(\d+(?:\.\d+)?)([mb])(?:-|$)", model.lower().partition(":")[2])
    return float(size[1]) * (1e6 if size[2] == "m" else 1e9) if size else None


def usable_window(model: str, listed: int) -> int:
    """The part of a listed window that an ordinary request may fill."""
    family = family_of(model)
    if (version_of("^gpt-", family) or (0, 0)) >= (5, 0):
        return _GPT_INPUT_LIMITS.get(listed, listed)
    if (version := claude_version(family)) and version < (4, 6):
        return min(listed, _CLAUDE_WINDOW_WITHOUT_BETA)
    return listed
