import json
import random

import pytest

from kajitori.core.text import estimate_tokens
from kajitori.search.passages import best_passages, split


def orders(count, **options):
    rows = [{"id": number, "status": "shipped", "note": "left at the door"} for number in range(count)]
    rows[count * 2 // 3]["note"] = "お見積もりの件 refund policy"
    return json.dumps(rows, **options)


@pytest.mark.parametrize("query", ["refunded policies", "見積", "What was REFUNDED?"])
@pytest.mark.parametrize("escaped", [True, False])
def test_one_record_is_found_in_a_single_line_of_json(query, escaped):
    text = orders(30_000, ensure_ascii=escaped)
    [(offset, passage)] = best_passages(text, query, 550)
    assert '"id": 20000, "status": "shipped"' in passage
    assert text[offset : offset + len(passage)] == passage


def test_a_number_is_not_found_inside_longer_numbers():
    text = "".join(f"order {number} shipped\n" for number in reversed(range(50_000)))
    assert "order 42 shipped" in best_passages(text, "order 42", 550)[0][1]


def test_a_whole_word_outranks_the_same_letters_inside_another():
    text = "A category of things.\n" * 200 + "The cat sat.\n"
    assert "The cat sat." in best_passages(text, "cat", 550)[0][1]


@pytest.mark.parametrize("tokens", [20, 100, 550, 8000])
def test_passages_fit_the_budget_when_everything_matches(tokens):
    found = best_passages("出荷しました shipped. " * 20_000, "shipped", tokens)
    assert 0 < sum(estimate_tokens(passage) for _, passage in found) <= tokens


@pytest.mark.parametrize("query", ["", "   ", "zebra", '"zebra" (', "\x00\ud800"])
def test_no_match_gives_nothing(query):
    assert best_passages(orders(100), query, 550) == []


def test_punctuation_is_found_as_typed():
    assert "!!!" in best_passages("fine\n" * 2000 + "!!! broke\n", "!!!", 550)[0][1]


def test_pieces_cover_the_text_and_none_is_too_large():
    dice = random.Random(1)
    for _ in range(50):
        text = "".join(dice.choices(["a", "word ", "\n", "語", "。", "😀", "},"], k=dice.randrange(600)))
        tokens = dice.randrange(3, 80)
        pieces = [text[start:end] for start, end in split(text, tokens)]
        assert "".join(pieces) == text
        assert all(estimate_tokens(piece) <= tokens for piece in pieces)
