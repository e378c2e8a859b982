"""Parsing of the top level of a machine file."""

from pathlib import Path
from typing import get_args

from engine.language import nodes
from engine.language.diagnostics import DiagnosticReport, limit_suggestion_cost
from engine.language.document import MappingNode, parse_document
from engine.language.fields import Fields
from engine.language.parser import cases, evals, schedules, schemas, settings, steps, tools
from engine.language.parser.entries import (
    ClassSchemaLoader,
    FileContext,
    ParserTable,
    YamlEntry,
    describe_node,
    parse_entries,
)
from engine.language.sources import SourceCache
from engine.language.validation import SchemaValidator

_FIELD_NAMES = frozendict(machine="name", verifies="cases")
_STARTER_HINT = "start with `machine: NAME` and `steps:`; `engine new NAME` writes a starter"


@limit_suggestion_cost()
def parse_machine(
    path: Path, sources: SourceCache, report: DiagnosticReport, load_class_schema: ClassSchemaLoader | None = None
) -> nodes.MachineDefinition | None:
    """Parse the file at `path`, reading through `sources` and adding diagnostics to `report`.

    Returns None if the file is not a YAML mapping. Raises `UsageError` if it cannot be read.
    """
    root = parse_document(sources.read_source(path), str(path), report)
    if root is None:
        return None
    entry = YamlEntry(
        FileContext(path, sources, report, load_class_schema=load_class_schema), path.name, root.position, root
    )
    if not isinstance(root, MappingNode):
        message = f"a machine must be a mapping, but this file is {describe_node(root)}"
        entry.report_value_error("bad-value", message, _STARTER_HINT)
        return None
    return _parse_root(entry)


def _parse_root(root: YamlEntry) -> nodes.MachineDefinition:
    entries = root.get_allowed_entries(MACHINE_KEYS)
    for key in {"machine", "steps"} - entries.keys():
        root.report_key_error("missing-key", f"a machine needs `{key}`", _STARTER_HINT)
    if "flows" in entries:
        root.file.flow_names = entries["flows"].try_parse(YamlEntry.get_entries)
    values = parse_entries({key: entries[key].with_path(key) for key in MACHINE_KEYS if key in entries}, MACHINE_KEYS)
    fallback_input_schema = {"type": "object"} if "inputs" in entries else schemas.build_empty_input_schema()
    fallbacks = {
        "name": root.file.path.stem,
        "steps": (nodes.InvalidStep(position=root.position, key="steps"),),
        "inputs": Fields(SchemaValidator(fallback_input_schema), root.position),
    }
    if "permissions" in values:
        values["sandbox"] = values["permissions"].pop("sandbox", None)
    fields = fallbacks | {_FIELD_NAMES.get(key, key): value for key, value in values.items()}
    machine = nodes.MachineDefinition(path=root.file.path, position=root.position, **fields)  # type: ignore[arg-type]
    if machine.schedule:
        schedules.validate_schedule_inputs(entries["schedule"], machine.schedule, machine.inputs)
    return machine


def _parse_secrets(entry: YamlEntry) -> tuple[str, ...]:
    positions = dict(entry.parse_items(lambda secret: (secret.parse_variable_name(), secret.position)))
    entry.file.declare_names("secrets", positions)
    return tuple(positions)


def _parse_flow(entry: YamlEntry) -> nodes.Located[nodes.Body]:
    return nodes.Located(steps.parse_body(steps.append_path_label(entry, entry.name)), entry.position)


# Parsed in this order, so that declarations precede their uses.
MACHINE_KEYS: ParserTable = {
    "machine": YamlEntry.parse_string,
    "description": YamlEntry.parse_text,
    "inputs": schemas.parse_inputs,
    "outputs": schemas.parse_outputs,
    "unknown_fields": lambda entry: entry.parse_choice(get_args(nodes.UnknownFieldsPolicy)),
    "schedule": schedules.parse_schedule,
    "model": settings.parse_model,
    "models": settings.parse_model_aliases,
    "secrets": _parse_secrets,
    "permissions": settings.parse_permissions,
    "budget": settings.parse_budget,
    "mcp": tools.parse_mcp_servers,
    "steps": steps.parse_body,
    "flows": lambda entry: entry.parse_values(_parse_flow),
    "verifies": cases.parse_test_cases,
    "evals": evals.parse_evals,
}
