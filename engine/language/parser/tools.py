"""Parsing of the tools that a step uses, and of the MCP servers that a machine declares."""

import re

from msgspec.structs import replace

from engine.language import nodes
from engine.language.diagnostics import find_closest_match
from engine.language.document import MappingNode, ScalarNode, SequenceNode
from engine.language.expressions import ArrayValue, ObjectValue, Value
from engine.language.parser import settings, templates
from engine.language.parser.entries import InvalidEntryError, ParserTable, YamlEntry, parse_entries

_VALID_NAME = re.compile(r"[\w.-]+")
_KEYS_BY_TRANSPORT = frozendict(command=("command", "args", "env"), url=("url", "headers"))
_SERVER_HINT = "write `{command, args, env}` to start a server, or `{url, headers}` to connect to one"


def parse_reference(entry: YamlEntry) -> nodes.Located[str]:
    """Parse a tool reference such as `std/glob`, without resolving it."""
    return entry.attach_position(entry.parse_literal())


def parse_arguments(entry: YamlEntry) -> Value:
    """Parse `with`: a mapping, or a template that evaluates to one."""
    return templates.parse_value(entry) if _is_template(entry) else templates.parse_mapping(entry)


def parse_approval(entry: YamlEntry) -> nodes.ApprovalSpec | None:
    """Parse `approve`: a boolean, or a mapping of options, which implies true."""
    if isinstance(entry.node, MappingNode):
        values = entry.parse_record(APPROVAL_KEYS)
        return nodes.ApprovalSpec(condition=values.pop("if", None), **values)
    return nodes.ApprovalSpec() if entry.parse_boolean() else None


def parse_tools(entry: YamlEntry) -> tuple[nodes.ToolUse, ...]:
    """Parse the `tools` of an `ask`: a list of tools, or a mapping of names to tools."""
    if not isinstance(entry.node, MappingNode):
        uses = [item.try_parse(_parse_tool_use) for item in entry.parse_items(lambda item: item)]
    elif "call" in (entries := entry.get_entries()) and len(entries.keys() & TOOL_KEYS) > 1:
        raise entry.report_key_error("bad-value", "this tool has no name", "write `NAME: {call: ..., with: ...}`")
    else:
        uses = [tool.try_parse(_parse_named_tool_use) for tool in entries.values()]
    if None in uses:
        raise InvalidEntryError
    return tuple(filter(None, uses))


def parse_mcp_servers(entry: YamlEntry) -> dict[str, ObjectValue]:
    """Parse `mcp`. An invalid server is still defined, so that its uses cause no further errors."""
    return {
        name: server.try_parse(_parse_server) or ObjectValue({}, {}, server.position)
        for name, server in entry.get_entries().items()
    }


def _parse_named_tool_use(entry: YamlEntry) -> nodes.ToolUse:
    return replace(_parse_tool_use(entry), name=_validate_name(entry, "tool"))


def _parse_tool_use(entry: YamlEntry) -> nodes.ToolUse:
    if isinstance(entry.node, SequenceNode):
        raise entry.report_mismatch("one tool", "write a reference such as `std/glob`, or `{call: ..., with: ...}`")
    if not isinstance(entry.node, MappingNode):
        return nodes.ToolUse(parse_reference(entry))
    if not any(key in TOOL_KEYS or find_closest_match(key, TOOL_KEYS) for key in entry.get_entries()):
        hint = "write `{call: REFERENCE}`; to name tools, omit the `- ` and write `NAME: REFERENCE` for each"
        raise entry.report_value_error("missing-key", "this tool needs `call`", hint)
    values = entry.parse_record(TOOL_KEYS, required=["call"])
    return nodes.ToolUse(values.pop("call"), values.pop("with", None), **values)


def _validate_name(entry: YamlEntry, noun: str) -> str:
    if not _VALID_NAME.fullmatch(entry.name):
        message = f"`{entry.name}` is not a valid {noun} name"
        raise entry.report_key_error("bad-name", message, "use letters, digits, `_` and `-`")
    return entry.name


def _parse_server(entry: YamlEntry) -> ObjectValue:
    _validate_name(entry, "server")
    if not isinstance(entry.node, MappingNode):
        raise entry.report_mismatch("a mapping", _SERVER_HINT)
    entries = entry.get_allowed_entries(SERVER_KEYS)
    _require_one_transport(entry, entries)
    values = parse_entries(entries, SERVER_KEYS)
    return ObjectValue(values, {name: entries[name].position for name in values}, entry.node.position)


def _require_one_transport(server: YamlEntry, entries: dict[str, YamlEntry]) -> None:
    transport = next((name for name in entries if name in _KEYS_BY_TRANSPORT), None)
    if transport is None:
        raise server.report_key_error("missing-key", f"server `{server.name}` needs `command` or `url`", _SERVER_HINT)
    for name, entry in entries.items():
        if name not in _KEYS_BY_TRANSPORT[transport]:
            raise entry.report_key_error("unknown-key", f"`{name}` cannot be used with `{transport}`", _SERVER_HINT)


def _parse_command(entry: YamlEntry) -> Value:
    if isinstance(entry.node, SequenceNode):
        raise entry.report_mismatch("one program", "list its arguments under `args`")
    return _parse_non_empty_template(entry)


def _parse_non_empty_template(entry: YamlEntry) -> Value:
    if isinstance(entry.node, ScalarNode):
        entry.parse_string()  # rejects blank text
    return templates.parse_text_template(entry)


def _is_template(entry: YamlEntry) -> bool:
    return "{{" in str(entry.scalar)


def _parse_string_list(entry: YamlEntry) -> Value:
    """Parse numbers as their source text, so that the server receives `1.10` and `007` unchanged."""
    if _is_template(entry):
        return templates.parse_value(entry)
    return ArrayValue(tuple(map(templates.parse_text_template, entry.get_items())), entry.node.position)


def _parse_string_mapping(entry: YamlEntry) -> Value:
    if _is_template(entry):
        return templates.parse_value(entry)
    return templates.parse_mapping(entry, templates.parse_text_template)


APPROVAL_KEYS: ParserTable = {
    "if": templates.parse_bare_expression,
    "editable": lambda entry: entry.parse_items(lambda item: item.attach_position(item.parse_literal())),
    "timeout": settings.parse_timeout,
}
TOOL_KEYS: ParserTable = {
    "call": parse_reference,
    "with": parse_arguments,
    "approve": parse_approval,
    "idempotent": YamlEntry.parse_boolean,
}
SERVER_KEYS: ParserTable = {
    "command": _parse_command,
    "args": _parse_string_list,
    "env": _parse_string_mapping,
    "url": _parse_non_empty_template,
    "headers": _parse_string_mapping,
}
