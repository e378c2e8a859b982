"""Parsing of `verifies`. Only syntax is checked here: an incorrect or empty test fails when it runs."""

from typing import Any

from engine.language import nodes
from engine.language.document import MappingNode, SequenceNode
from engine.language.errors import ERROR_KINDS
from engine.language.parser import templates
from engine.language.parser.entries import ParserTable, YamlEntry
from engine.language.parser.settings import parse_json_object
from engine.language.values import Json

_FIELD_NAMES = frozendict(
    {"test": "name", "given": "inputs", "assuming": "stubs", "real": "real_names", "assert": "assertions"}
)


def parse_test_cases(entry: YamlEntry) -> tuple[nodes.TestCase, ...]:
    """Parse `verifies`."""
    return entry.parse_items(_parse_test_case)


def _parse_test_case(entry: YamlEntry) -> nodes.TestCase:
    values = entry.parse_record(CASE_KEYS, required=["test"])
    fields = {_FIELD_NAMES.get(key, key): value for key, value in values.items()}
    fields |= fields.pop("expect", {})
    return nodes.TestCase(position=entry.position, **fields)


def _parse_inputs(entry: YamlEntry) -> tuple[dict[str, Json], ...]:
    if isinstance(entry.node, SequenceNode) and not entry.node.items:
        hint = "write `given: {}` for one run with no inputs"
        raise entry.report_value_error("bad-value", "`given` lists no runs", hint)
    return entry.parse_items(parse_json_object) or ({},)


def _parse_file_content(entry: YamlEntry) -> nodes.Located[str]:
    return nodes.Located(entry.parse_text(), entry.position)


def _parse_stub(entry: YamlEntry) -> nodes.Located[Json]:
    return nodes.Located(entry.parse_json(), entry.position)


def _parse_deps(entry: YamlEntry) -> nodes.Located[Json]:
    return entry.attach_position(
        parse_json_object(entry) if isinstance(entry.node, MappingNode) else entry.parse_string()
    )


def _parse_expect(entry: YamlEntry) -> dict[str, Any]:
    fields = entry.get_entries() if isinstance(entry.node, MappingNode) else {}
    positions = {name: field.position for name, field in fields.items()}
    return {"expect": entry.attach_position(entry.parse_json()), "expect_positions": positions}


def _parse_expect_error(entry: YamlEntry) -> nodes.Located[dict[str, str]]:
    if not isinstance(entry.node, MappingNode):
        raise entry.report_mismatch("a mapping", "write any of `{kind: ..., step: ..., message: ...}`")
    return entry.attach_position(entry.parse_record(ERROR_KEYS))


ERROR_KEYS: ParserTable = {
    "kind": lambda entry: entry.parse_choice(ERROR_KINDS),
    "step": YamlEntry.parse_string,
    "message": YamlEntry.parse_string,
}
CASE_KEYS: ParserTable = {
    "test": YamlEntry.parse_string,
    "given": _parse_inputs,
    "files": lambda entry: entry.parse_values(_parse_file_content),
    "assuming": lambda entry: entry.parse_values(_parse_stub),
    "real": lambda entry: entry.parse_items(lambda name: name.attach_position(name.parse_string())),
    "deps": _parse_deps,
    "expect": _parse_expect,
    "expect_error": _parse_expect_error,
    "assert": lambda entry: entry.parse_items(templates.parse_bare_expression),
}
