"""Parsing of steps and bodies. `VERBS` and `COMMON_KEYS` define the allowed keys and the parser of each."""

from collections import ChainMap
from collections.abc import Callable, Collection
from typing import Any, Literal, get_args

from msgspec import Struct

from engine.language import document, nodes
from engine.language.diagnostics import find_closest_match, format_names, suggest_name
from engine.language.document import MappingNode, SequenceNode
from engine.language.errors import ERROR_KINDS
from engine.language.expressions import ObjectValue, Value
from engine.language.parser import examples, handoffs, schemas, settings, templates, tools, waits
from engine.language.parser.entries import (
    EntryParser,
    InvalidEntryError,
    ParserTable,
    YamlEntry,
    describe_node,
    parse_entries,
)
from engine.language.values import Json, to_json

_RESERVED_NAMES = (
    *("input", "steps", "loop", "secrets"),
    *("true", "false", "null", "none", "True", "False", "None", "and", "or", "not", "in", "is", "if", "else"),
)
# A key has no effect unless the step has one of its prerequisites.
_PREREQUISITE_KEYS = frozendict(
    max_turns=("tools", "handoffs", "inbox"),
    protocol=("tools", "handoffs"),
    max_handoffs=("handoffs",),
    keep_cancelled=("conversation",),
)


class KeySpec(Struct, frozen=True):
    """How one key of a step is parsed."""

    parameter: str  # of `VerbSpec.factory`
    parser: EntryParser
    required: bool = False
    # An invalid value makes the step an `InvalidStep`, because checking it without this key would give false errors.
    essential: bool = False


class VerbSpec(Struct, frozen=True):
    """The keys that are specific to a verb, and the function that builds its node from their values."""

    factory: Callable[..., nodes.Step]
    keys: dict[str, KeySpec]


def parse_body(entry: YamlEntry) -> nodes.Body:
    """Parse a step or a list of steps. A step that fails to parse is reported and replaced by a placeholder."""
    if isinstance(entry.node, SequenceNode) and entry.node.items:
        items = [item.with_path(f"{entry.path}[{index}]") for index, item in enumerate(entry.get_items())]
        return handoffs.group_handoff_targets(tuple(map(_parse_step, items)), entry.file.report)
    if isinstance(entry.node, SequenceNode) or entry.is_null:
        hint = "indent a step under it, such as `compute: {}`"
        entry.report_key_error("bad-value", f"`{entry.name}` has no steps", hint)
        return (nodes.InvalidStep(position=entry.position, key=entry.path),)
    return handoffs.group_handoff_targets((_parse_step(entry.with_path(f"{entry.path}[0]")),), entry.file.report)


def append_path_label(entry: YamlEntry, label: Json) -> YamlEntry:
    """Append `(label)` to the path of a flow, state or arm, so that its path does not depend on its siblings."""
    is_identifier = isinstance(label, str) and label.isidentifier() and label not in _RESERVED_NAMES
    segment = label if is_identifier else to_json(label).replace("%", "%25").replace("/", "%2F")
    return entry.with_path(f"{entry.path}({segment})")


def _parse_step(entry: YamlEntry) -> nodes.Step:
    if not isinstance(entry.node, MappingNode):
        hint = "write a verb and its value, such as `ask: ...`, or `run: NAME` for a flow"
        entry.report_value_error("bad-value", f"a step must be a mapping, not {describe_node(entry.node)}", hint)
        return nodes.InvalidStep(position=entry.node.position, key=entry.path)
    source_keys = entry.get_entries()
    entries = entry.get_allowed_entries(_KEYS_BY_VERB[None], suggested_keys=_get_suggested_keys(source_keys))
    identity = _parse_identity(entry, entries.get("id"))
    verb = _determine_verb(entry, entries, source_keys)
    previous_id_count = len(entry.file.id_entries)
    children = {name: child.with_path(f"{identity['key']}.{name}") for name, child in entries.items() if name != "id"}
    values = parse_entries(children, _PARSERS_BY_VERB[verb])
    if verb is None or not _validate_required_keys(verb, entries, values):
        return _build_placeholder(identity, entry.file.id_entries[previous_id_count:])
    _warn_ineffective_keys(entries, values)
    if "catch" in values and "on_error" not in entries:
        hint = "add `on_error: continue`, or a handler"
        entries["catch"].report_key_error("missing-key", "`catch` needs `on_error`", hint)
    if "index_as" in values and values["index_as"] == values.get("as", "item"):
        message = f"`index_as` is `{values['index_as']}`, which already names the item"
        entries["index_as"].report_value_error("duplicate", message, "choose another name, such as `index`")
    keys = _KEYS_BY_VERB[verb]
    return VERBS[verb].factory(**identity, **{keys[name].parameter: value for name, value in values.items()})


def _parse_identity(step: YamlEntry, id_entry: YamlEntry | None) -> dict[str, Any]:
    """Return the `position`, `key` and `id` fields of a step."""
    identity = {"position": step.node.position, "key": step.path}
    if id_entry is None or (name := id_entry.try_parse(YamlEntry.parse_string)) is None:
        return identity
    return identity | {"id": name, "key": id_entry.try_parse(_declare_id) or step.path}


def _declare_id(entry: YamlEntry) -> str:
    name = _validate_identifier(entry, entry.parse_string())
    if previous := entry.file.declared_names.get(f"steps.{name}"):
        hint = f"rename one; the other is on line {previous.line}"
        raise entry.report_value_error("duplicate", f"the id `{name}` is used twice", hint)
    entry.file.declare_names("steps", {name: entry.position})
    entry.file.id_entries.append(entry)
    return name


def _find_verbs(keys: Collection[str]) -> list[str]:
    """Return the verbs in `keys`, except one that is also a key of another, as `do` is of a loop."""
    verbs = [key for key in keys if key in VERBS]
    return [verb for verb in verbs if not any(other != verb and verb in VERBS[other].keys for other in verbs)]


def _get_suggested_keys(source_keys: Collection[str]) -> Collection[str]:
    """Return the candidates for a misspelled key. If `do` is the only verb, the key may be a loop's verb."""
    verbs = _find_verbs(source_keys)
    return _KEYS_BY_VERB[verbs[0]] if len(verbs) == 1 and verbs != ["do"] else (*VERBS, *COMMON_KEYS)


def _determine_verb(step: YamlEntry, entries: dict[str, YamlEntry], source_keys: Collection[str]) -> str | None:
    """Return the step's verb, or None if it is missing or ambiguous. `entries` has misspelled keys corrected."""
    verbs = _find_verbs(entries)
    if len(verbs) > 1:
        message = f"a step has one verb, but this one has {format_names(verbs)}"
        entries[verbs[1]].report_key_error("verb", message, "start each step with its own `- `")
    # An unknown key is probably the verb, and has already been reported.
    if not verbs and all(name in entries for name in source_keys):
        hint = f"add one of {format_names(VERBS)}, or remove a `- ` that splits a step"
        step.report_value_error("verb", "this step has no verb", hint)
    if len(verbs) != 1:
        return None
    verb = verbs[0]
    misplaced_keys = [name for name in entries if name not in _KEYS_BY_VERB[verb]]
    for name in misplaced_keys:
        if name in source_keys:
            _report_misplaced_key(entries[name], verb)
    return None if verb == "do" and (misplaced_keys or any(name not in entries for name in source_keys)) else verb


def _report_misplaced_key(entry: YamlEntry, verb: str) -> None:
    accepting_verbs = [name for name, spec in VERBS.items() if entry.name in spec.keys]
    hint = f"it belongs to {format_names(accepting_verbs)}; the keys here are {format_names(_KEYS_BY_VERB[verb])}"
    entry.report_key_error("unknown-key", f"`{entry.name}` is not a key of `{verb}`", hint)


def _validate_required_keys(verb: str, entries: dict[str, YamlEntry], values: dict[str, Any]) -> bool:
    """Report missing keys, and return whether `values` suffices to build the step."""
    is_complete = verb in values
    for name, key in _KEYS_BY_VERB[verb].items():
        if key.required and name not in entries:
            hint = f"add `{name}:`, aligned with `{verb}`"
            entries[verb].report_key_error("missing-key", f"`{verb}` needs `{name}`", hint)
        if name not in values and (key.required or (key.essential and name in entries)):
            is_complete = False
    return is_complete


def _warn_ineffective_keys(entries: dict[str, YamlEntry], values: dict[str, Any]) -> None:
    for name, keys in _PREREQUISITE_KEYS.items():
        if name in values and not any(map(values.get, keys)):
            entry = entries[name]
            message = f"`{name}` has no effect without `{keys[0]}`"
            hint = f"give the step `{keys[0]}`, or remove this key"
            entry.file.report.add_warning(entry.position, "no-effect", message, hint)


def _build_placeholder(identity: dict[str, Any], nested_ids: list[YamlEntry]) -> nodes.Step:
    """Return a placeholder for an invalid step. It defines the nested ids, so their uses cause no further errors."""
    if not nested_ids:
        return nodes.InvalidStep(**identity)
    body = tuple(
        nodes.InvalidStep(position=entry.position, key=entry.parse_string(), id=entry.parse_string())
        for entry in nested_ids
    )
    return nodes.DoStep(**identity, body=body)


def _validate_identifier(entry: YamlEntry, name: str) -> str:
    if not name.isidentifier():
        hint = "use letters, digits and `_`, and do not start with a digit"
        raise entry.report_key_error("bad-name", f"`{name}` cannot be used as a name in expressions", hint)
    return name


def _validate_local_name(entry: YamlEntry, name: str) -> str:
    if _validate_identifier(entry, name) in _RESERVED_NAMES:
        raise entry.report_key_error("bad-name", f"`{name}` is reserved in expressions", "choose another name")
    return name


def _parse_local_name(entry: YamlEntry) -> str:
    return _validate_local_name(entry, entry.parse_string())


def _parse_let(entry: YamlEntry) -> ObjectValue:
    valid_names = entry.parse_values(lambda binding: _validate_local_name(binding, binding.name))
    bindings = templates.parse_mapping(entry)
    if len(valid_names) < len(bindings.entries):
        raise InvalidEntryError
    return bindings


def _parse_on_error(entry: YamlEntry) -> nodes.Body | Literal["continue"]:
    if entry.scalar == "continue":
        return "continue"
    if entry.scalar is not None:
        hint = "write `on_error: continue`, or a step that replaces the output"
        raise entry.report_mismatch("`continue` or steps", hint)
    return parse_body(entry)


def _parse_catch(entry: YamlEntry) -> tuple[str, ...]:
    node = entry.node
    if entry.is_null or isinstance(node, MappingNode) or (isinstance(node, SequenceNode) and not node.items):
        hint = "write `catch: [tool, timeout]`, and put the handler under `on_error`"
        raise entry.report_mismatch("kinds of error", hint)
    return entry.parse_items(lambda kind: kind.parse_choice(ERROR_KINDS))


def _parse_postcondition(entry: YamlEntry) -> nodes.Postcondition:
    if isinstance(entry.scalar, str):
        raise entry.report_mismatch("a list of checks", "write `- {that: EXPRESSION, else: MESSAGE}`")
    values = entry.parse_record(ENSURE_KEYS, required=["that"])
    if "for_each" in entry.get_entries() and "for_each" not in values:  # `item` would be reported as undefined
        raise InvalidEntryError
    return nodes.Postcondition(values["that"], values.get("else"), values.get("for_each"))


def _parse_attachments(entry: YamlEntry) -> Value:
    if isinstance(entry.node, MappingNode) or entry.is_null:
        raise entry.report_mismatch("a path or a list of paths", "write `attach: [chart.png, report.pdf]`")
    return templates.parse_value(entry)


def _build_call_step(
    reference: nodes.Located[str],
    arguments: Value | None = None,
    approve: nodes.ApprovalSpec | None = None,
    idempotent: bool | None = None,
    **step_fields: Any,
) -> nodes.CallStep:
    return nodes.CallStep(tool=nodes.ToolUse(reference, arguments, approve, idempotent), **step_fields)


def _parse_arms(entry: YamlEntry) -> tuple[nodes.MatchArm, ...]:
    if not isinstance(entry.node, MappingNode) or not entry.node.pairs:
        hint = "write `VALUE: STEP` for each arm"
        raise entry.report_value_error("bad-value", "`when` must map values to steps", hint)
    arms = []
    for key, node in document.get_unique_pairs(entry.node, entry.file.report, typed=True):
        if key.raw == "otherwise":
            hint = "align `otherwise` with `when`, or quote it if it is a value"
            entry.file.report.add_warning(key.position, "indentation", "this arm matches the text `otherwise`", hint)
        arm = YamlEntry(entry.file, key.text, key.position, node, entry.path)
        arms.append(nodes.MatchArm(key.value, key.position, parse_body(append_path_label(arm, key.value))))
    return tuple(arms)


def _parse_accumulators(entry: YamlEntry) -> ObjectValue:
    accumulators = templates.parse_mapping(entry)
    entry.file.declare_names("loop", accumulators.key_positions)
    return accumulators


def _parse_state_accumulators(entry: YamlEntry) -> ObjectValue:
    if conflict := entry.get_entries().get("state"):
        message = "`state` is reserved for the final state in the output of `states`"
        conflict.report_key_error("bad-name", message, "rename this accumulator")
    return _parse_accumulators(entry)


def _parse_branches(entry: YamlEntry) -> nodes.Body:
    if not isinstance(entry.node, SequenceNode):
        raise entry.report_mismatch("a list of steps", "write each branch as `- id: NAME` with its verb")
    branches = parse_body(entry)
    unnamed = [branch for branch in branches if branch.id is None]
    for branch in unnamed:
        if not isinstance(branch, nodes.InvalidStep):
            hint = "add `id: NAME`; the step's output contains each branch's output under its id"
            entry.file.report.add_error(branch.position, "missing-key", "a `parallel` branch needs an `id`", hint)
    if unnamed:
        raise InvalidEntryError
    return branches


def _parse_states(entry: YamlEntry) -> dict[str, nodes.State]:
    states = entry.get_entries()
    if not states:
        hint = "write `NAME: {do: STEP, next: NAME}` for each"
        raise entry.report_key_error("bad-value", "`states` has no states", hint)
    return {name: _parse_state(append_path_label(state, name), states) for name, state in states.items()}


def _parse_state(entry: YamlEntry, state_names: Collection[str]) -> nodes.State:
    values = entry.parse_record(STATE_KEYS)
    transitions = tuple(
        nodes.Transition(target, transition.get("if"))
        for transition in values.get("next", ())
        if (target := _resolve_state_name(transition["to"], state_names))
    )
    return nodes.State(entry.position, values.get("do", ()), transitions)


def _parse_transition(entry: YamlEntry) -> dict[str, Any]:
    if isinstance(entry.node, MappingNode):
        return entry.parse_record(TRANSITION_KEYS, required=["to"])
    return {"to": entry}


def _resolve_state_name(entry: YamlEntry, state_names: Collection[str]) -> nodes.Located[str] | None:
    """Return the state that `entry` names. An unknown name is reported, and resolves to its closest match."""
    name = entry.try_parse(YamlEntry.parse_literal)
    if name is not None and name not in state_names:
        hint = suggest_name(name, state_names, "states")
        entry.report_value_error("unknown-name", f"there is no state `{name}`", hint)
        name = find_closest_match(name, state_names)
    return None if name is None else entry.attach_position(name)


def _build_states_step(
    states: dict[str, nodes.State], start: YamlEntry | None = None, **step_fields: Any
) -> nodes.StatesStep:
    start_name = start and _resolve_state_name(start, states)
    return nodes.StatesStep(states=states, start=start_name.value if start_name else next(iter(states)), **step_fields)


def _parse_flow_name(entry: YamlEntry) -> nodes.Located[str]:
    name = entry.parse_literal()
    flow_names = entry.file.flow_names
    if flow_names is None:
        raise InvalidEntryError
    if name not in flow_names:
        if flow_names:
            hint = suggest_name(name, flow_names, "flows")
        else:
            hint = "define it under `flows`, or use `call` for a tool or machine"
        raise entry.report_value_error("unknown-name", f"there is no flow `{name}`", hint)
    return entry.attach_position(name)


def _defer_parsing(entry: YamlEntry) -> YamlEntry:
    """Return `entry` unparsed: a state name is resolved once all states are known."""
    return entry


ENSURE_KEYS: ParserTable = {
    "for_each": templates.parse_bare_expression,
    "that": templates.parse_bare_expression,
    "else": templates.parse_text_template,
}
TRANSITION_KEYS: ParserTable = {"if": templates.parse_bare_expression, "to": _defer_parsing}
STATE_KEYS: ParserTable = {"do": parse_body, "next": lambda entry: entry.parse_items(_parse_transition)}

COMMON_KEYS = {
    "id": KeySpec("id", _declare_id),
    "description": KeySpec("description", YamlEntry.parse_text),
    "if": KeySpec("condition", templates.parse_bare_expression),
    "let": KeySpec("let", _parse_let, essential=True),
    "on_error": KeySpec("on_error", _parse_on_error),
    "catch": KeySpec("catch", _parse_catch),
    "budget": KeySpec("budget", settings.parse_budget),
    "retry": KeySpec("retry", settings.parse_retry),
    "timeout": KeySpec("timeout", settings.parse_timeout),
    "ensure": KeySpec("ensure", lambda entry: entry.parse_items(_parse_postcondition)),
}
_PROMPT = KeySpec("prompt", templates.parse_text_template)
_RETURNS = KeySpec("returns", schemas.parse_returns, essential=True)
_LOOP_BODY = KeySpec("body", parse_body, required=True)
_MAX_ITERATIONS = KeySpec("max_iterations", YamlEntry.parse_integer)

VERBS = {
    "ask": VerbSpec(
        nodes.AskStep,
        {
            "ask": _PROMPT,
            "system": KeySpec("system", templates.parse_text_template),
            "model": KeySpec("model", settings.parse_model),
            "returns": _RETURNS,
            "tools": KeySpec("tools", tools.parse_tools, essential=True),
            "max_turns": KeySpec("max_turns", YamlEntry.parse_integer),
            "protocol": KeySpec("protocol", lambda entry: entry.parse_choice(get_args(nodes.ToolProtocol))),
            "conversation": KeySpec("conversation", lambda entry: entry.attach_position(entry.parse_literal())),
            "attach": KeySpec("attach", _parse_attachments),
            "inbox": KeySpec("inbox", waits.parse_signal_name),
            "keep_cancelled": KeySpec("keep_cancelled", YamlEntry.parse_boolean),
            "examples": KeySpec("examples", examples.parse_examples),
            "handoffs": KeySpec("handoffs", handoffs.parse_handoffs),
            "max_handoffs": KeySpec("max_handoffs", YamlEntry.parse_integer),
        },
    ),
    "ask_person": VerbSpec(nodes.AskPersonStep, {"ask_person": _PROMPT, "returns": _RETURNS}),
    "wait": VerbSpec(waits.build_wait_step, {"wait": KeySpec("target", waits.parse_wait), "returns": _RETURNS}),
    "call": VerbSpec(
        _build_call_step,
        {
            "call": KeySpec("reference", tools.parse_reference),
            "with": KeySpec("arguments", tools.parse_arguments, essential=True),
            "approve": KeySpec("approve", tools.parse_approval),
            "idempotent": KeySpec("idempotent", YamlEntry.parse_boolean),
        },
    ),
    "compute": VerbSpec(nodes.ComputeStep, {"compute": KeySpec("value", templates.parse_value)}),
    "match": VerbSpec(
        nodes.MatchStep,
        {
            "match": KeySpec("subject", templates.parse_bare_expression),
            "when": KeySpec("arms", _parse_arms, required=True),
            "otherwise": KeySpec("otherwise", parse_body),
        },
    ),
    "while": VerbSpec(
        nodes.WhileStep,
        {
            "while": KeySpec("test", templates.parse_bare_expression),
            "do": _LOOP_BODY,
            "accumulate": KeySpec("accumulate", _parse_accumulators, essential=True),
            "max_iterations": _MAX_ITERATIONS,
        },
    ),
    "for_each": VerbSpec(
        nodes.ForEachStep,
        {
            "for_each": KeySpec("items", templates.parse_bare_expression),
            "do": _LOOP_BODY,
            "as": KeySpec("name", _parse_local_name, essential=True),
            "index_as": KeySpec("index_name", _parse_local_name, essential=True),
            "concurrency": KeySpec("concurrency", YamlEntry.parse_integer),
        },
    ),
    "parallel": VerbSpec(nodes.ParallelStep, {"parallel": KeySpec("branches", _parse_branches)}),
    "states": VerbSpec(
        _build_states_step,
        {
            "states": KeySpec("states", _parse_states),
            "start": KeySpec("start", _defer_parsing),
            "accumulate": KeySpec("accumulate", _parse_state_accumulators, essential=True),
            "max_iterations": _MAX_ITERATIONS,
        },
    ),
    "do": VerbSpec(nodes.DoStep, {"do": KeySpec("body", parse_body)}),
    "run": VerbSpec(nodes.RunStep, {"run": KeySpec("flow", _parse_flow_name)}),
    "return": VerbSpec(nodes.ReturnStep, {"return": KeySpec("value", templates.parse_value)}),
    "fail": VerbSpec(nodes.FailStep, {"fail": KeySpec("message", templates.parse_text_template)}),
}

# None is for a step whose verb is missing or ambiguous, which may have any key.
_KEYS_BY_VERB: dict[str | None, dict[str, KeySpec]] = {
    **{verb: spec.keys | COMMON_KEYS for verb, spec in VERBS.items()},
    None: dict(ChainMap(*(spec.keys for spec in VERBS.values()), COMMON_KEYS)),
}
_PARSERS_BY_VERB = {verb: {name: key.parser for name, key in keys.items()} for verb, keys in _KEYS_BY_VERB.items()}
