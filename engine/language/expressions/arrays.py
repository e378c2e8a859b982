"""Filters for arrays and objects. None mutates its input or returns a generator or a tuple."""

from collections.abc import Callable, Iterator
from functools import reduce

from jinja2 import filters as jinja

from engine.language import limits
from engine.language.expressions.builtins import AsArray, AsBoolean, AsString, get_builtin
from engine.language.expressions.errors import (
    EvaluationError,
    UndefinedError,
    check_array_length,
    check_input_size,
    check_text_length,
    describe_value,
    join_within_limit,
)
from engine.language.expressions.operators import ARITHMETIC, get_item
from engine.language.expressions.predicates import TESTS, UNDEFINED_RESULTS
from engine.language.values import Json, get_type_name, to_hashable, to_json, to_text

AttributePath = str | int | None  # not a `type` statement, because `Builtin` inspects the union
type Getter = Callable[[Json], Json]

_MAX_LINEAR_SEARCHES = 8  # this many searches of an array take less time than building a set from it


def create_getter(attribute: AttributePath, default: Json = None) -> Getter:
    """Return a function that reads the dotted path `attribute`, such as `user.emails.0`, from an item.

    A non-null `default` replaces a missing or null value. Without one, a missing value raises `UndefinedError`.
    """
    segments = [] if attribute is None else str(attribute).split(".")
    keys = [int(segment) if segment.isdecimal() or isinstance(attribute, int) else segment for segment in segments]

    def read_attribute(item: Json) -> Json:
        try:
            for key in keys:
                item = get_item(item, key)
        except UndefinedError:
            if default is None:
                raise
            return default
        return default if item is None else item

    return read_attribute


def _create_key_function(getter: Getter, case_sensitive: bool) -> Getter:
    return getter if case_sensitive else lambda item: key.lower() if isinstance(key := getter(item), str) else key


def _apply_ordering(function: Callable[..., Json], items: list[Json], key: Getter, **options: bool) -> Json:
    """Call `min`, `max` or `sorted`, and raise `EvaluationError` if the keys are not comparable."""
    try:
        return function(items, key=key, **options)
    except TypeError:
        type_names = " and ".join(sorted({get_type_name(key(item)) for item in items}))
        raise EvaluationError(f"values of type {type_names} cannot be ordered") from None


def get_length(value: list[Json] | str | dict[str, Json]) -> int:
    """Return the number of items, characters or keys."""
    return len(value)


def to_list(value: AsArray) -> list[Json]:
    """Return a copy of `value` as an array."""
    return value


def _require_items(items: list[Json], item_description: str) -> list[Json]:
    if not items:
        raise UndefinedError(f"the array is empty, so it has no {item_description} item")
    return items


def get_first(value: AsArray) -> Json:
    """Return the first item."""
    return _require_items(value, "first")[0]


def get_last(value: AsArray) -> Json:
    """Return the last item."""
    return _require_items(value, "last")[-1]


def find_minimum(value: AsArray, case_sensitive: AsBoolean = False, attribute: AttributePath = None) -> Json:
    """Return the smallest item, compared by `attribute` if it is set."""
    items = _require_items(value, "smallest")
    return _apply_ordering(min, items, _create_key_function(create_getter(attribute), case_sensitive))


def find_maximum(value: AsArray, case_sensitive: AsBoolean = False, attribute: AttributePath = None) -> Json:
    """Return the largest item, compared by `attribute` if it is set."""
    items = _require_items(value, "largest")
    return _apply_ordering(max, items, _create_key_function(create_getter(attribute), case_sensitive))


def sort_items(
    value: AsArray, reverse: AsBoolean = False, case_sensitive: AsBoolean = False, attribute: AttributePath = None
) -> Json:
    """Sort by `attribute`, which may list several paths separated by commas."""
    paths = [path.strip() for path in attribute.split(",")] if isinstance(attribute, str) else [attribute]
    for path in reversed(paths):  # the sort is stable, so the first path becomes the primary key
        key = _create_key_function(create_getter(path), case_sensitive)
        value = _apply_ordering(sorted, value, key, reverse=reverse)
    return value


def reverse_items(value: list[Json] | str | dict[str, Json]) -> Json:
    """Return the items, characters or keys in reverse order."""
    return (list(value) if isinstance(value, dict) else value)[::-1]


def remove_duplicates(value: AsArray, case_sensitive: AsBoolean = True, attribute: AttributePath = None) -> list[Json]:
    """Return the first item for each distinct key, comparing keys as JSON."""
    key = _create_key_function(create_getter(attribute), case_sensitive)
    first_items: dict[object, Json] = {}
    for item in value:
        first_items.setdefault(to_hashable(key(item)), item)
    return list(first_items.values())


def group_items(
    value: AsArray, attribute: str | int, default: Json = None, case_sensitive: AsBoolean = False
) -> list[Json]:
    """Return `[key, items]` pairs, sorted by key."""
    getter = create_getter(attribute, default)
    key = _create_key_function(getter, case_sensitive)
    groups: dict[object, list[Json]] = {}
    for item in _apply_ordering(sorted, value, key):
        _, members = groups.setdefault(to_hashable(key(item)), [getter(item), []])
        members.append(item)
    return list(groups.values())


def join_items(value: AsArray, d: AsString = "", attribute: AttributePath = None) -> str:
    """Join the items as text. `d` is Jinja's keyword for the separator."""
    items = value if attribute is None else map(create_getter(attribute), value)
    return join_within_limit(map(to_text, items), d)


def sum_items(value: AsArray, attribute: AttributePath = None, start: float | list[Json] = 0) -> Json:
    """Add numbers, or concatenate arrays."""
    terms = [start, *(value if attribute is None else map(create_getter(attribute), value))]
    if all(isinstance(term, list) for term in terms):
        return flatten_array(terms, 1)
    return reduce(ARITHMETIC["+"], terms)  # the rounding of the built-in `sum` depends on the Python version


def flatten_array(value: list[Json], levels: int | None = None) -> list[Json]:
    """Flatten `levels` levels of nested arrays, or all of them if `levels` is None."""
    flattened: list[Json] = []
    for item in value:
        if isinstance(item, list) and levels != 0:
            flattened += flatten_array(item, None if levels is None else levels - 1)
            check_array_length(len(flattened))
        else:
            flattened.append(item)
    return flattened


def split_into_batches(value: AsArray, linecount: int, fill_with: Json = None) -> list[Json]:
    """Split the array into arrays of `linecount` items."""
    _check_split_count("batch", "linecount", linecount, fill_with)
    return list(jinja.do_batch(value, linecount, fill_with))


def split_into_slices(value: AsArray, slices: int, fill_with: Json = None) -> list[Json]:
    """Split the array into `slices` arrays."""
    _check_split_count("slice", "slices", slices, fill_with)
    return list(jinja.sync_do_slice(value, slices, fill_with))


def _check_split_count(filter_name: str, parameter_name: str, count: int, fill_value: Json) -> None:
    if count < 1:
        raise EvaluationError(f"`{filter_name}` expected at least 1 for `{parameter_name}`, not {count}")
    check_array_length(count)
    check_text_length(count * len(to_json(fill_value)))


def _filter_items(
    items: list[Json], attribute: AttributePath, test_call: tuple[Json, ...], *, expected: bool
) -> Iterator[Json]:
    """Yield the items whose test result is `expected`.

    `test_call` is the name of a test followed by its arguments. If it is empty, the test is truthiness.
    """
    test_name = to_text(test_call[0]) if test_call else None
    test_arguments = test_call[1:]
    test = bool if test_name is None else get_builtin(TESTS, test_name, "test").compile_call(len(test_call))
    if test_name == "in":
        test = _optimize_membership_test(test, test_arguments[0], len(items))
    getter = create_getter(attribute)
    for item in items:
        try:
            result = test(getter(item), *test_arguments)
        except UndefinedError:
            if test_name not in UNDEFINED_RESULTS:
                raise
            result = UNDEFINED_RESULTS[test_name]
        if result is expected:
            yield item


def _optimize_membership_test(test: Callable[..., Json], container: Json, search_count: int) -> Callable[..., Json]:
    """Return a form of the `in` test for `search_count` items, each of which would otherwise scan `container`."""
    if isinstance(container, list) and search_count > _MAX_LINEAR_SEARCHES:
        members = set(map(to_hashable, container))
        return lambda item, _: to_hashable(item) in members
    if isinstance(container, str):
        total_length = search_count * len(container)
        check_input_size("in", total_length, limits.SEARCHED_CHARACTERS, "characters to search over all items")
    return test


def select_items(value: AsArray, *test: Json) -> list[Json]:
    """Return the items that pass `test`."""
    return list(_filter_items(value, None, test, expected=True))


def reject_items(value: AsArray, *test: Json) -> list[Json]:
    """Return the items that fail `test`."""
    return list(_filter_items(value, None, test, expected=False))


def select_by_attribute(value: AsArray, attribute: str | int, *test: Json) -> list[Json]:
    """Return the items whose `attribute` passes `test`."""
    return list(_filter_items(value, attribute, test, expected=True))


def reject_by_attribute(value: AsArray, attribute: str | int, *test: Json) -> list[Json]:
    """Return the items whose `attribute` fails `test`."""
    return list(_filter_items(value, attribute, test, expected=False))


def get_attribute(value: Json, name: str) -> Json:
    """Return the field `name` of `value`."""
    return get_item(value, name)


def to_pairs(value: dict[str, Json]) -> list[Json]:
    """Return an object's `[key, value]` pairs."""
    return [[key, item] for key, item in value.items()]


def sort_pairs(
    value: dict[str, Json], case_sensitive: AsBoolean = False, by: str = "key", reverse: AsBoolean = False
) -> Json:
    """Return the object's `[key, value]` pairs, sorted by the element that `by` names."""
    if by not in ("key", "value"):
        raise EvaluationError(f"`dictsort` expected `key` or `value` for `by`, not {describe_value(by)}")
    return sort_items(to_pairs(value), reverse, case_sensitive, 0 if by == "key" else 1)


def merge_objects(value: dict[str, Json] | list[Json], *others: Json, recursive: AsBoolean = False) -> dict[str, Json]:
    """Merge `value`, an object or an array of objects, with `others`. Later keys take precedence."""
    merged: dict[str, Json] = {}
    for source in (*(value if isinstance(value, list) else [value]), *others):
        if not isinstance(source, dict):
            raise EvaluationError(f"`merge` expected an object, not {describe_value(source)}")
        for key, item in source.items():
            is_nested = recursive and isinstance(item, dict) and isinstance(merged.get(key), dict)
            merged[key] = merge_objects(merged[key], item, recursive=True) if is_nested else item
    return merged
