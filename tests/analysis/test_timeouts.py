import pytest

import engine
from support.machines import write_test_file


def list_messages(step):
    write_test_file("steps: [{ask_person: Go?}]", "question.yaml")
    return [diagnostic.message for diagnostic in engine.check(write_test_file(f"steps: [{step}]"))]


@pytest.mark.parametrize(
    ("step", "expected"),
    [
        ("{wait: 1h, timeout: 2h}", "the `timeout` of 2h can never expire: the wait ends after 1h"),
        ("{do: [{ask_person: Go?}, {compute: 1}], timeout: 1h}", "this step only waits"),
        ("{for_each: [1], do: {wait: {signal: go}}, timeout: 1h}", "this step only waits"),
        ("{call: ./question.yaml, timeout: 1h}", "this step only waits"),
        ("{compute: 1, timeout: 1h}", "no call or loop to interrupt"),
        ("{wait: 2 weeks}", "`wait` must be a duration"),
        ("{wait: -1}", "`wait` must be a duration"),
        ("{wait: {until: '2027-03-01T09:00'}}", "`until` must be a time with a UTC offset"),
        ("{wait: {signal: go, timeout: 1h}}", "exactly one of `until` and `signal`"),
        ("{wait: {signal: '{{ run.id }}'}}", "cannot be a template"),
        ("{wait: '{{ [1] }}'}", "takes a string or a number"),
        ("{wait: 1h, returns: {a: string}}", "a timer has no output"),
        ("{call: std/clock, approve: {timeout: 0}}", "longer than zero"),
        ("{for_each: [1], index_as: item, do: {compute: 1}}", "already names the item"),
        ("{compute: '{{ run.name }}'}", "`name`"),
    ],
)
def test_invalid_step_is_reported(step, expected):
    (message,) = list_messages(step)
    assert expected in message


@pytest.mark.parametrize(
    "step",
    [
        "{wait: 2h, timeout: 1h}",
        "{wait: {signal: go}, timeout: 1h}",
        "{ask_person: Go?, timeout: 1h}",
        "{do: [{ask_person: Go?}, {call: std/clock}], timeout: 1h}",
    ],
)
def test_timeout_that_can_expire_is_accepted(step):
    assert list_messages(step) == []
