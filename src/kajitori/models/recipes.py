"""Rebuilds the body of a past request from its recipe, so that the journal need not keep a copy."""

from __future__ import annotations

from typing import Any

from kajitori.core.model import Request
from kajitori.core.text import dump


def render(recipe: dict[str, Any] | None, request: Request) -> bytes:
    """The body of a past request.

    Exactly the bytes that were sent. With no recipe, as from a scripted model, a neutral JSON form.
    """
    if recipe is None:
        return _neutral(request)
    if recipe.get("wire") == "local":
        from kajitori.models.local import model

        return model.render(recipe, request)
    from kajitori.models.wire.body import build
    from kajitori.models.wire.recipe import Recipe

    return bytes(build(Recipe.from_data(recipe), request)[0])


def _neutral(request: Request) -> bytes:
    epoch = request.epoch
    return dump(
        {
            "instructions": epoch.instructions,
            "tools": [
                {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
                for tool in epoch.tools
            ],
            "settings": epoch.settings.to_data(),
            "messages": [message.to_data() for message in request.messages],
            "tool_choice": request.tool_choice,
            "stream": request.stream,
        }
    )
