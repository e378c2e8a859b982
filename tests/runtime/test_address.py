"""Building and parsing effect addresses."""

import pytest

from engine.runtime import address

NESTED = "explore[3]/reason~2/reason#0.1!approve"


def test_builders_produce_stored_syntax():
    attempt_prefix = address.build_attempt_prefix(address.build_iteration_prefix("explore", 3) + "reason", 2)
    call_address = f"{attempt_prefix}reason{address.format_request_suffix(0)}{address.format_tool_call_suffix(1)}"
    assert address.build_permission_addresses(call_address) == [f"{call_address}!permit", NESTED]


@pytest.mark.parametrize(
    ("step_address", "expected"),
    [("", True), ("explore", True), ("explore[3]/reason", True), ("explor", False), ("reason", False)],
)
def test_is_within_matches_only_complete_keys(step_address, expected):
    assert address.is_within(NESTED, step_address) is expected


@pytest.mark.parametrize(
    ("child_address", "expected"),
    [("a#0", (None, None)), ("a[0]/b", (None, 0)), ("a~2/a#0", (2, None)), ("a~3/a[1]/b[5]/c", (3, 1))],
)
def test_attempt_and_iteration_are_parsed_relative_to_step(child_address, expected):
    assert address.parse_attempt_and_iteration(child_address, "a") == expected


def test_parsers_extract_parts_of_nested_address():
    assert address.get_ask_address(NESTED) == "explore[3]/reason~2/reason"
    assert address.get_iteration_indexes(NESTED) == "[3]"
    assert list(address.iter_segment_keys(NESTED)) == ["explore[3]", "reason~2", "reason"]
    assert address.is_model_tool_call_address(NESTED)
    assert not address.is_attachment_address(NESTED)


def test_stripped_keys_ignore_repetition_numbers():
    assert address.strip_attempt_numbers("a~2/a#0") == address.strip_attempt_numbers("a~3/a#0")
    assert address.strip_repetition_numbers("a[0]/b#1") == address.strip_repetition_numbers("a[7]/b#2")


def test_index_in_the_key_of_a_retried_step_is_not_an_iteration():
    assert address.parse_attempt_and_iteration("steps[0]~2/steps[0].do[1]", "steps[0]") == (2, None)
    assert address.parse_attempt_and_iteration("steps[0]~2/steps[0][3]/a", "steps[0]") == (2, 3)
