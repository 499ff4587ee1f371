import pytest

from benchmarks.bfcl import is_right, lenient_calls

TRUTH = [{"play": {"artist": ["Maroon 5"], "loud": ["", True]}}, {"play": {"artist": ["Queen"]}}]


@pytest.mark.parametrize(
    "text",
    [
        '<tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call>',
        "Sure:\n```\n{'name': 'f', 'arguments': {'a': 1}}\n```",
        '<tools>{"name": "f", "parameters": {"a": integer}}</tools>{"name": "f", "arguments": {"a": 1}}',
    ],
)
def test_the_unconstrained_model_gets_credit_for_a_call_in_any_dress(text):
    assert lenient_calls(text) == [("f", {"a": 1})]


def test_a_broken_call_is_not_the_same_as_no_call():
    assert lenient_calls('{"name": "f", "arguments": {"a": ') is None
    assert lenient_calls("I cannot do that.") == []


def test_calls_must_pair_off_with_the_expected_ones():
    queen, maroon = ("play", {"artist": "queen"}), ("play", {"artist": "Maroon 5"})
    assert is_right([queen, maroon], TRUTH)
    assert not is_right([queen, queen], TRUTH)
    assert not is_right([queen], TRUTH)
    assert not is_right([queen, ("play", {"artist": "Maroon 5", "loud": 1})], TRUTH)
    assert not is_right([queen], [])
