"""The `to_csv` and `from_csv` filters."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import engine
from support.machines import load_test_machine


def evaluate(expression, value):
    machine = load_test_machine(f'inputs: {{value: any}}\nsteps: [{{return: "{{{{ input.value | {expression} }}}}"}}]')
    return machine.run({"value": value}, store=None).output


@pytest.mark.parametrize(
    ("expression", "value", "expected"),
    [
        ("to_csv", [{"a": 1}, {"b": "x;y", "a": None}], '"a","b"\r\n1,""\r\n"","x;y"\r\n'),
        ("to_csv(['n', '=t'], delimiter=';')", [[-1.5, "=1+1"]], '"n";"\'=t"\r\n-1.5;"\'=1+1"\r\n'),
        ("to_csv", [], ""),
        ("from_csv", "\ufeff\r\n;;\r\na; b;\r\n1,5;007;\r\n\r\n", [{"a": "1,5", "b": "007"}]),
        ("from_csv", '"a;b",c\n1,2', [{"a;b": "1", "c": "2"}]),
        ("from_csv", "", []),
    ],
)
def test_filter_result(expression, value, expected):
    assert evaluate(expression, value) == expected


@pytest.mark.parametrize(
    ("expression", "value", "message"),
    [
        ("to_csv", ["a"], "an object or an array"),
        ("from_csv", "a,b\n1,2\n3", "line 3: the row has 1 cells"),
        ("from_csv", "Title\na,b\n1,2", "line 2: the row has 2 cells"),
        ("from_csv", 'a\n"open', "line 2"),
        ("from_csv", "a,a\n1,2", "duplicate column"),
        ("from_csv('ab')", "a", "one character"),
    ],
)
def test_invalid_table_is_an_expression_error(expression, value, message):
    with pytest.raises(engine.EngineError, match=message):
        evaluate(expression, value)


@given(
    st.lists(st.fixed_dictionaries(dict.fromkeys("ab", st.text(' ,;"\né|').map(lambda text: f"x{text}"))), max_size=4)
)
def test_text_round_trips(rows):
    assert evaluate("to_csv | from_csv", rows) == rows
