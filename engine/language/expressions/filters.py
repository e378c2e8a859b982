"""The table of filters, keyed by the names that machine authors write."""

from jinja2 import filters as jinja

from engine.language.expressions import arrays, conversions, regexes, strings, tables
from engine.language.expressions.builtins import AsArray, Builtin, build_table, get_builtin
from engine.language.expressions.errors import UndefinedError, check_text_length
from engine.language.values import Json, to_text


def _map_items(value: AsArray, /, *filter: Json, **options: Json) -> list[Json]:
    """Apply `filter`, a filter name and its arguments, to each item. Without one, read `attribute` from each item."""
    if not filter:
        return list(_MAP_ATTRIBUTE.compile_call(1, list(options))(value, *options.values()))
    apply_filter = get_builtin(FILTERS, to_text(filter[0]), "filter").compile_call(len(filter), list(options))
    arguments = (*filter[1:], *options.values())
    results = []
    total_length = 0
    for item in value:
        result = apply_filter(item, *arguments)
        results.append(result)
        if isinstance(result, str | list | dict):
            total_length += len(result)
            check_text_length(total_length)
    return results


def _map_attribute(value: list[Json], attribute: str | int, default: Json = ...) -> list[Json]:
    getter = arrays.create_getter(attribute)

    def get_or_default(item: Json) -> Json:
        try:
            return conversions.apply_default(getter(item), default)
        except UndefinedError:
            return default

    return list(map(getter if default is ... else get_or_default, value))


def _return_unchanged(value: Json) -> Json:
    return value


_MAP_ATTRIBUTE = Builtin("map", _map_attribute)

FILTERS = build_table(
    {
        "capitalize": strings.create_text_filter(str.capitalize),
        "center": strings.center_text,
        "escape e forceescape": strings.create_text_filter(jinja.do_forceescape),
        "format": strings.format_text,
        "indent": strings.indent_text,
        "lower": strings.create_text_filter(str.lower),
        "quote": strings.quote_for_shell,
        "regex_findall": regexes.find_all_matches,
        "regex_replace": regexes.replace_matches,
        "regex_search": regexes.find_first_match,
        "replace": strings.replace_text,
        "striptags": strings.strip_tags,
        "title": strings.to_title_case,
        "trim": strings.trim_text,
        "truncate": strings.truncate_text,
        "upper": strings.create_text_filter(str.upper),
        "urlencode": strings.encode_for_url,
        "wordcount": strings.count_words,
        "wordwrap": strings.wrap_text,
        "abs": conversions.get_absolute_value,
        "default d": conversions.apply_default,
        "filesizeformat": conversions.format_file_size,
        "float": conversions.to_float,
        "from_csv": tables.parse_csv,
        "from_json": conversions.parse_json,
        "int": conversions.to_int,
        "pprint": conversions.format_indented_json,
        "round": conversions.round_number,
        "safe": _return_unchanged,
        "string": conversions.to_string,
        "to_csv": tables.format_csv,
        "to_yaml": conversions.format_yaml,
        "tojson": conversions.format_json,
        "attr": arrays.get_attribute,
        "batch": arrays.split_into_batches,
        "dictsort": arrays.sort_pairs,
        "first": arrays.get_first,
        "flatten": arrays.flatten_array,
        "groupby": arrays.group_items,
        "items": arrays.to_pairs,
        "join": arrays.join_items,
        "last": arrays.get_last,
        "length count": arrays.get_length,
        "list": arrays.to_list,
        "map": _map_items,
        "max": arrays.find_maximum,
        "merge": arrays.merge_objects,
        "min": arrays.find_minimum,
        "reject": arrays.reject_items,
        "rejectattr": arrays.reject_by_attribute,
        "reverse": arrays.reverse_items,
        "select": arrays.select_items,
        "selectattr": arrays.select_by_attribute,
        "slice": arrays.split_into_slices,
        "sort": arrays.sort_items,
        "sum": arrays.sum_items,
        "unique": arrays.remove_duplicates,
    }
)
