# ruff: noqa: E501  (the tables have one case per line)
"""Results, errors and limits of expressions."""

import json
from itertools import product

import pytest

from engine.language.errors import EngineError
from engine.language.expressions import ArrayValue, Constant, ObjectValue
from engine.language.values import to_hashable, to_json
from support.expressions import START_POSITION, evaluate_expression, get_error_message, parse_template, render_template

ORDER = {"items": [{"n": 2, "tag": "b"}, {"n": 1, "tag": "A"}, {"n": 2, "tag": "a", "x": None}], "note": None}


def parse_cases(table):
    """Split each line of `table` at `=>`, into an expression and its expected result."""
    return [[side.strip() for side in line.split("=>")] for line in table.strip().splitlines()]


RESULT_CASES = r"""
    '123'                                               => "123"
    [1, (2, 3), {1: null, true: none}]                  => [1, [2, 3], {"1": null, "true": null}]
    {1: 'one'}[1]                                       => "one"
    7 // 2 + 7 % 2 + 2 ** 3 - -1                        => 13
    [1 / 2, 'ab' * 2, 2 * [0], [1] + [2]]               => [0.5, "abab", [0, 0], [1, 2]]
    [1 < 2 < 3, 1 < 3 < 2, 0 or 'x', 1 and [], not '']  => [true, false, "x", [], true]
    'yes' if false                                      => null
    'x' ~ true ~ null ~ [1, 'é']                        => "xtrue[1, \"é\"]"
    [true == 1, 1 == 1.0, [true] != [1], {'a': 0} == {'a': false}] => [false, true, true, false]
    [true in [1], 1 in [true, 1.0], 'b' in 'abc', 'note' not in order] => [false, true, true, false]
    [1, true, 1.0, 'a', 'A', [1], [1]] | unique         => [1, true, "a", "A", [1]]
    ['abc'[1:], [1, 2, 3][::-2], order.items.0.n, order['items'][-1].tag] => ["bc", [3, 1], 2, "a"]
    order.keys()                                        => ["items", "note"]
    [{'a': 1}.items(), {'a': 1}.values(), order.get('q'), order.get('q', 1)] => [[["a", 1]], [1], null, 1]
    order.buyer.address[0].city | default('?')          => "?"
    [order.note | default(1), order.note.x | d(2), 0 | default(3), 0 | default(4, true)] => [1, 2, 0, 4]
    [] | first | default('none')                        => "none"
    [order.a.b is defined, order.note is defined, nothing is undefined] => [false, true, true]
    [order.note is null, true is number, 1 is integer, order is mapping, 9 is divisibleby 3] => [true, false, true, true, true]
    [range(3), range(1, 3), range(5, 0, -2)]            => [[0, 1, 2], [1, 2], [5, 3, 1]]
    ['12' | int, '2.9' | int, 'ff' | int(base=16), 'x' | int(0), 'x' | float(null), ' 2.5' | float] => [12, 2, 255, 0, null, 2.5]
    [true | string, null | string, [1, null, true, [2]] | join('-')] => ["true", "", "1--true-[2]"]
    {'b': '<é>', 'a': 1} | tojson                       => "{\"b\": \"<é>\", \"a\": 1}"
    [1] | tojson(indent=2)                              => "[\n  1\n]"
    '{"a": [1.5]}' | from_json                          => {"a": [1.5]}
    {'b': [1, 1.5], 'a': 'é', 'c': '12e3'} | to_yaml    => "b:\n- 1\n- 1.5\na: é\nc: '12e3'"
    [([[1]] * 2) | to_yaml, 'a' | to_yaml]              => ["- - 1\n- - 1", "a"]
    [[1, [2, [3]]] | flatten, [1, [2, [3]]] | flatten(1)] => [[1, 2, 3], [1, 2, [3]]]
    {'a': {'x': 1}, 'b': 1} | merge({'a': {'y': 2}})    => {"a": {"y": 2}, "b": 1}
    [{'a': {'x': 1}}, {'a': {'y': 2}}] | merge(recursive=true) => {"a": {"x": 1, "y": 2}}
    ['a 12' | regex_search('\d+'), 'a' | regex_search('\d'), 'k=v' | regex_search('K=(.)', 1, ignorecase=true)] => ["12", null, "v"]
    ['a1 b2' | regex_findall('\d'), 'a1 b2' | regex_findall('(\w)(\d)')] => [["1", "2"], [["a", "1"], ["b", "2"]]]
    ['a ab' | regex_replace('\b(a)\b', '<\1>'), 'aaa' | regex_replace('a', 'b', 2)] => ["<a> ab", "bba"]
    ['a b; c' | quote, ['a', 'b c'] | quote, '' | quote] => ["'a b; c'", "a 'b c'", "''"]
    order.items | map(attribute='x', default=0)         => [0, 0, 0]
    order.items | map(attribute='tag') | map('replace', 'a', new='z') => ["b", "A", "z"]
    order.items | selectattr('x', 'defined') | length   => 1
    order.items | rejectattr('n', '==', 2)              => [{"n": 1, "tag": "A"}]
    [[0, 1, 2] | select, [0, 1, 2] | reject('odd')]     => [[1, 2], [0, 2]]
    order.items | sort(attribute='n,tag') | join(attribute='tag') => "Aab"
    order.items | groupby('n') | map('first')           => [1, 2]
    [order.items | sum(attribute='n'), [[1], [2]] | sum(start=[]), (order.items | max(attribute='tag')).tag] => [5, [1, 2], "b"]
    ['%s: %05.1f%%' % (true, 2.25), '%s' % [1], '%(a)s' % {'a': 1}, '%s-%d' | format(null, 2)] => ["true: 002.2%", "[1]", "1", "-2"]
    '{} {:,} {x:>5} {{}}'.format([1], 1000, x=true)     => "[1] 1,000  true {}"
    ['a/b'.split('/'), 'a=b'.partition('='), 'ab'.startswith(('x', 'a')), ', '.join([1, 2])] => [["a", "b"], ["a", "=", "b"], true, "1, 2"]
    [[1, true, 1].count(1), [1, true].index(true)]      => [2, 1]
    {'q': 'a b', 'on': true} | urlencode                => "q=a+b&on=true"
    ['<b>a</b> <!-- x -->&amp;' | striptags, '<' | escape] => ["a &", "&lt;"]
    'a\n\u00e9\'\\'                                     => "a\né'\\"
"""

ERROR_CASES = r"""
    order.nots               => `order` has no key `nots`; its keys are `items`, `note` (did you mean `note`?)
    [order.cost]             => no key `cost`
    order.items[5].n         => `order.items` has no index 5; its length is 3
    order.note.x             => `order.note` is null, so it has no key `x`
    order.items[true]        => has no index true
    order.__class__          => no key `__class__`
    '{0.__class__}'.format(1) => no key `0.__class__`
    ordr                     => unknown name `ordr`; did you mean `order`?
    order.items | map(attribute='x') => no key `x`
    1 / 0 | default(1)       => division by zero
    'a' + 1                  => join text with `~`
    order.note + 1           => replace null with
    order < 1                => `<` does not support an object and the number 1
    -'a'                     => `-` does not support the string "a"
    1 in 'a'                 => `in` cannot search for the number 1
    '1,5' | float            => cannot convert the string "1,5" to a number
    'nan' | float            => cannot convert
    null | int               => cannot convert null
    order.note | length      => `length` expected an array or a string or an object, not null
    'a' | truncate('b')      => expected an integer for `length`
    order.upper()            => `upper` expected a string, not an object
    [1, 'a'] | sort          => integer and string cannot be ordered
    [] | max                 => the array is empty
    '{' | from_json          => `from_json` cannot parse
    'NaN' | from_json        => `from_json` cannot parse
    '"\\ud800"' | from_json  => `from_json` cannot parse
    'a' | regex_search('(')  => fails as a regular expression
    'a' | regex_replace('a', '\\ud800') => surrogate
    '%c' % 55296             => is not a supported format
    '{:c}'.format(55296)     => is not a supported format
    '%s %s' % (1,)           => needs more values
    [1] | map('up' ~ 'er')   => did you mean `upper`?
    {[1]: 2}                 => an array cannot be a key
    1e308 * 10               => not finite
    2.0 ** 9999              => too large
    (-8) ** 0.5              => no fractional power
    loop.cycle(1, 2)         => only inside
    'a' * 10 ** 8            => a text length of 100,000,000 exceeds the limit of 67,108,864 characters
    range(10 ** 3999)        => an array length of over 1,000,000,000,000,000,000 exceeds the limit of 1,000,000 items
    'a' | trim('b' * 129)    => `trim` received 129 characters to remove, which exceeds the limit of 128
    [1] | batch(0)           => `batch` expected at least 1 for `linecount`, not 0
"""

LIMIT_CASES = r"""
    9 ** (9 ** 9)
    (10 ** 3000) * (10 ** 3000)
    'a' * 10 ** 12
    [0] * 10 ** 12
    ['a' * 10 ** 6] * 10 ** 6
    range(10 ** 30)
    range(10 ** 3999, 10 ** 3999 + 10 ** 5)
    ('a' * 2 ** 22 ~ 'a') | title
    ('a' * 2 ** 22 ~ 'a') | wordwrap
    ('a' * 2 ** 22 ~ 'a') | format
    ('a' * 2 ** 22 ~ 'a').format()
    ('a' * 2 ** 22) | to_yaml
    range(200001) | to_yaml
    ('a' * 2 ** 24 ~ 'a') | striptags
    ('a' * 2 ** 24 ~ 'a') | indent
    ('a' * 2 ** 24 ~ 'a') | wordcount
    ('"' ~ '[' * 4000001 ~ '"') | from_json
    'a' | trim('b' * 129)
    'a'.rstrip('b' * 129)
    (['a'] * 10 ** 4) | select('in', 'a' * 10 ** 6)
    [0] * 10 ** 6 + [0]
    '%999999999999s' % 1
    '%.999999999999f' | format(1)
    '{:999999999999}'.format(1)
    'a' | center(10 ** 12)
    'a'.ljust(10 ** 12)
    'a'.zfill(10 ** 12)
    ('\n' * 10 ** 4) | indent(10 ** 6)
    ('a' * 10 ** 6) | replace('a', 'b' * 10 ** 6)
    ('a' * 10 ** 6) | regex_replace('a', 'b' * 10 ** 6)
    ('a ' * 10 ** 3) | wordwrap(1, wrapstring='b' * 10 ** 6)
    range(10 ** 5) | join('a' * 10 ** 6)
    range(10 ** 5) | map('center', 10 ** 6)
    [1] | batch(10 ** 12, 0)
    [1] | slice(10 ** 12)
    [[1]] | tojson(10 ** 12)
    5 | round(-(10 ** 9))
    ('[' * 200 ~ ']' * 200) | from_json
    'a' | regex_search('((a{1000}){1000}){1000}')
"""


@pytest.mark.parametrize(("expression", "expected"), parse_cases(RESULT_CASES))
def test_expression_evaluates_to_expected_value(expression, expected):
    assert to_json(evaluate_expression(expression, order=ORDER)) == to_json(json.loads(expected))


@pytest.mark.parametrize(("expression", "expected_message"), parse_cases(ERROR_CASES))
def test_error_message_includes_cause_and_expression(expression, expected_message):
    message = get_error_message(expression, order=ORDER)
    assert expected_message in message
    assert expression in message


@pytest.mark.parametrize("expression", [case[0] for case in parse_cases(LIMIT_CASES)])
def test_exceeding_limit_raises_error(expression):
    assert "the limit of" in get_error_message(expression)


@pytest.mark.parametrize("name", ["regex_search", "regex_findall", "regex_replace"])
def test_slow_regex_times_out(name, monkeypatch):
    monkeypatch.setattr("engine.language.limits.REGEX_SECONDS", 0.02)
    assert "took longer" in get_error_message(f"('a' * 60 ~ 'b') | {name}('^(a|aa)+$')")


def test_set_based_membership_matches_in_operator():
    items = [1, 1.0, True, "1", None, [1], [True], {"a": 1.0}, 0.5, 1e20, -0.0, False]
    container = [1, [True], {"a": 1}, 0.5, 10**20, 0]
    expected = [item for item in items if evaluate_expression("item in container", item=item, container=container)]
    assert repr(evaluate_expression("items | select('in', container)", items=items, container=container)) == repr(
        expected
    )
    assert evaluate_expression("range(10 ** 5) | reject('in', range(1, 10 ** 5))") == [0]


@pytest.mark.parametrize("values", [range(0, 100 * (2**61 - 1), 2**61 - 1), map(list, product([-1, -2], repeat=7))])
def test_hashable_keys_resist_collisions(values):
    hashes = [hash(to_hashable(value)) for value in values]
    assert len(set(hashes)) == len(hashes)


def test_urlencode_chunking_does_not_change_result():
    assert evaluate_expression("[('é /' * 10 ** 5) | urlencode, {'a': 'é /' * 10 ** 5} | urlencode]") == [
        "%C3%A9%20/" * 10**5,
        "a=" + "%C3%A9+%2F" * 10**5,
    ]


def test_deeply_nested_value_raises_expression_error():
    nested = []
    for _ in range(5000):
        nested = [nested]
    assert "nested too deeply" in get_error_message("nested | flatten", nested=nested)


def test_error_message_never_quotes_truncated_string():
    assert "sk-" not in get_error_message("key | int", key="sk-" + "x" * 100)


def test_data_is_never_evaluated():
    assert render_template("[{{ text }}]", text="{{ 7*7 }}") == "[{{ 7*7 }}]"


def test_containers_evaluate_their_leaves():
    items = ArrayValue((Constant(1, START_POSITION), parse_template("{{ n }}")[0]), START_POSITION)
    assert ObjectValue({"a": items}, {"a": START_POSITION}, START_POSITION).evaluate({"n": 2}) == {"a": [1, 2]}


def test_invalid_template_raises_on_evaluation():
    with pytest.raises(EngineError, match="not a valid expression"):
        parse_template("{{ + }}")[0].evaluate({})


class TestStepOutputs:
    @pytest.mark.parametrize("steps", [{}, {"a": None}, {"a": {"error": {"kind": "tool"}}}])
    @pytest.mark.parametrize("path", ["steps.a.n", "steps['a']['n']", "steps.a[0]", "steps.a[1:]", "steps.a['n' ~ '']"])
    def test_field_of_step_without_output_is_null(self, steps, path):
        assert evaluate_expression(path, steps=steps) is None

    @pytest.mark.parametrize("output", [None, 1, "text", [1], {"n": 1}])
    def test_error_is_null_after_success(self, output):
        assert evaluate_expression("steps.a.error", steps={"a": output}) is None

    def test_unexecuted_step_is_null(self):
        assert evaluate_expression("steps.a") is None

    def test_error_of_failed_step_is_readable(self):
        assert evaluate_expression("steps.a.error.kind", steps={"a": {"error": {"kind": "tool"}}}) == "tool"

    def test_other_missing_keys_still_raise(self):
        assert "`steps.a.n` is null" in get_error_message("steps.a.n.deeper")
        assert "no key `n`" in get_error_message("steps.a.n", steps={"a": {"error": 1, "m": 2}})
        assert "no key `error`" in get_error_message("[steps.a][0].error", steps={"a": {"n": 1}})

    @pytest.mark.parametrize("name", ["steps", "loop"])
    def test_mutable_variable_is_copied(self, name):
        variable = {"a": 1}
        result = evaluate_expression(f"[{name}, {name} | default(0)]", **{name: variable})
        variable["a"] = 2
        assert result == [{"a": 1}, {"a": 1}]
