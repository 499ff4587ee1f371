"""The quarantined reader is a model with no tools, which turns untrusted text into enums, numbers and dates.

Nothing that it can write holds a sentence, so its answer enters the run as trusted.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, cast

from pydantic import PydanticUserError, TypeAdapter

from kajitori.agent.agent import Agent
from kajitori.core import threads
from kajitori.core.error_kinds import is_timeout
from kajitori.core.error_reports import log_error
from kajitori.core.errors import JournalError, ToolError, UsageError
from kajitori.core.labels import Label
from kajitori.core.messages import ToolCall
from kajitori.core.prompts import prompt
from kajitori.core.tools import Labelled, Tool, ToolContext
from kajitori.core.usage import Budget
from kajitori.durable.steps import step
from kajitori.runtime.attempt import enclosing
from kajitori.runtime.program import Models
from kajitori.tools.define import to_result

_DATES = ("date", "date-time", "time", "duration")
_CLOSED = ("integer", "number", "boolean", "null")
_MAX_ITEMS = 100
_TRIES = 4


def quarantined(
    source: Tool[..., Any], output: Any, *, instructions: str = "", model: Models | None = None
) -> Tool[..., Any]:
    """Returns the tool with its result hidden: the agent gets an `output`, which a reader fills in from it.

    Args:
        source: A tool that only reads.
        output: A type made of enums, literals, booleans, numbers and dates. A list needs a `max_length`.
        instructions: What the reader should look for, beyond what the fields say.
        model: The reader's model, if not the run's.
    """
    if not isinstance(source, Tool) or source.effect != "read":
        raise UsageError('quarantined() takes a tool with effect="read".')
    _check_closed(output)
    said = f"{prompt(__file__, 'reader')}\n\n{instructions}".strip()
    reader: Agent[Any] = Agent(
        f"{source.name} reader", model=model, instructions=said, output=output, budget=Budget(steps=_TRIES)
    ).replace(clears_labels=True)
    cleared = replace(source.label, source=f"quarantine:{source.name}", trust="trusted")

    async def read(fetch: Callable[[], Any]) -> Labelled:
        if (attempt := enclosing()) is None:
            raise UsageError(
                f"{source.name} is quarantined, so it works inside a run: as a tool, or in step()."
            )
        label = source.label

        async def quarantined_text() -> tuple[str, dict[str, Any]]:
            # A step, so that a resumed run shows the reader the same text. Its label is kept out of the run.
            try:
                value = await fetch()
            except JournalError:
                raise
            except Exception as error:  # whose words may be the outsider's
                log_error(error, f"The tool {source.name}", attempt.log.run_id)
                problem = "timed out" if is_timeout(error) else f"failed with {type(error).__name__}"
                raise ToolError(f"{source.name} {problem}.") from None
            own, value = (value.label, value.value) if isinstance(value, Labelled) else (label, value)
            text = to_result(ToolCall("", source.name, {}), value).text
            text = await attempt.context.screen(source.name, text) if attempt.context else text
            return text, dict(own.to_data())

        text, stored = await step(quarantined_text, effect="read", timeout=source.timeout)
        label = Label.from_data(cast(Any, stored))
        given = Labelled(
            text.strip() or prompt(__file__, "nothing to read"), replace(label, trust="untrusted")
        )
        try:
            options: Any = {} if model or not attempt.models else {"model": attempt.models}
            answer = (await reader.run(given, **options)).output
        except JournalError:
            raise
        except Exception:
            raise ToolError(f"The result of {source.name} could not be read into the fields.") from None
        return Labelled(answer, replace(label, source=cleared.source, trust="trusted"))

    async def invoke(arguments: dict[str, Any], context: Callable[[], ToolContext[Any]]) -> Labelled:
        return await read(lambda: source.invoke(arguments, context))

    async def function(*args: Any, **kwargs: Any) -> Any:
        return await read(lambda: threads.call(source.function, *args, **kwargs))

    function.__name__, function.__annotations__ = source.name, {"return": output}
    return replace(source, function=function, invoke=invoke, label=cleared, timeout=None)


def _check_closed(output: Any) -> None:
    try:
        adapter = TypeAdapter(output)
        schemas = [adapter.json_schema(mode=mode) for mode in ("validation", "serialization")]
    except PydanticUserError:
        raise UsageError(f"A quarantined output is a type that pydantic knows; got {output!r:.80}.") from None
    for schema in schemas:
        for place in _open_places(schema, schema.get("$defs", {}), "the output", ()):
            raise UsageError(
                f"A quarantined output holds only enums, booleans, numbers, dates, and lists of up to {_MAX_ITEMS} "
                f"with a max_length, but {place} could hold any text, and so an instruction."
            )


def _open_places(
    schema: dict[str, Any], definitions: dict[str, Any], place: str, within: tuple[str, ...]
) -> Iterator[str]:
    kind = schema.get("type")
    if reference := schema.get("$ref"):
        if reference in within:
            yield place
        else:
            yield from _open_places(
                definitions[reference.rpartition("/")[2]], definitions, place, (*within, reference)
            )
    elif options := schema.get("anyOf") or schema.get("oneOf"):
        for option in options:
            yield from _open_places(option, definitions, place, within)
    elif kind == "object":
        if schema.get("additionalProperties", "properties" not in schema) or "patternProperties" in schema:
            yield place
        for name, inner in schema.get("properties", {}).items():
            yield from _open_places(inner, definitions, name, within)
    elif kind == "array":
        if schema.get("maxItems", _MAX_ITEMS + 1) > _MAX_ITEMS:
            yield place
        for inner in schema.get("prefixItems") or [schema.get("items", {})]:
            yield from _open_places(inner, definitions, place, within)
    elif not (kind in _CLOSED or schema.get("format") in _DATES or schema.keys() & {"enum", "const"}):
        yield place
