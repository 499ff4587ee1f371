import random

import pytest

from kajitori.context.focus.checklist import read, revise


def open_titles(text):
    return [step.title for step in read(text).steps if not step.done]


@pytest.mark.parametrize(
    "text",
    [
        "* [X] A\n* [] B\n",
        "1. [x] A\n2) [ ] B",
        "－　［ｘ］　A\n・［　］B\n",
        "  - [x] A\n  - [ ] B\n- [x](https://example.com) a link\n",
        "## [x] A\n- [ ] part\n### Notes\n## [ ] B\n",
        "```\n- [ ] code\n```\n- [x] A\n- [-] dropped\n  - [ ] part\n- [ ] B\n",
    ],
)
def test_boxes_are_read_as_people_type_them(text):
    assert [(step.title, step.done) for step in read(text).steps] == [("A", True), ("B", False)]


@pytest.mark.parametrize(
    "start", ["", "Notes", "# P\n- [x] Z\n- [ ] A\n  mine\n# Q\n- [ ] B\n", "## [ ] A\nmine\n"]
)
def test_any_revision_gives_the_wanted_steps_loses_no_line_and_is_idempotent(start):
    for seed in range(100):
        chance, text = random.Random(seed), start
        for _ in range(4):
            titles = chance.choices("ABCDE", k=chance.randint(1, 5))
            wanted = [title + chance.choice(["", "\nhow", "\n- [ ] part", "\n# note"]) for title in titles]
            revised = revise(text, wanted, False)
            assert open_titles(revised) == titles
            assert revise(revised, wanted, False) == revised
            rest = iter(revised.replace("[-]", "[ ]").splitlines())
            assert all(line in rest for line in text.replace("[-]", "[ ]").splitlines())
            text = revised
