import importlib.util

import pytest

from kajitori import Decision

BEFORE = ["order = uuid()", "ticket = uuid()"]


def deployed(folder, name, lines):
    path = folder / f"{name}.py"
    body = "\n    ".join(
        [*lines, "SEEN.append(locals().copy())", "await ask_person('One?')", "await ask_person('Two?')"]
    )
    path.write_text(f"from kajitori import *\nSEEN = []\n@workflow\nasync def flow() -> None:\n    {body}\n")
    spec = importlib.util.spec_from_file_location(name, path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


@pytest.mark.parametrize(
    ("lines", "kept"),
    [
        (["trace = uuid()", *BEFORE], {"order": "order", "ticket": "ticket"}),
        ([BEFORE[0], "a = uuid()", "b = uuid()", BEFORE[1]], {"order": "order", "ticket": "ticket"}),
        (BEFORE[1:], {"ticket": "ticket"}),
        (["order_id = uuid()", BEFORE[1]], {"order_id": "order", "ticket": "ticket"}),
        (["a = uuid()", "b = uuid()"], {"a": "order", "b": "ticket"}),
    ],
)
async def test_a_value_stays_with_its_line_when_another_is_added_removed_or_edited(tmp_path, lines, kept):
    old, new = deployed(tmp_path, "old", BEFORE), deployed(tmp_path, "new", lines)
    run = await old.flow.run()
    for _ in range(2):
        await new.flow.resume(run.id, decision=Decision("answer", result="yes"))
    (before,), (after, again) = old.SEEN, new.SEEN
    assert {name: after[name] for name in kept} == {name: before[was] for name, was in kept.items()}
    assert after == again and len(set(after.values())) == len(after)
