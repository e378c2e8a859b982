"""Parsing of `handoffs`, and nesting of the steps that it names under the first agent of their group."""

import re
from pathlib import PurePosixPath

from msgspec.structs import replace

from engine.language import nodes
from engine.language.diagnostics import DiagnosticReport, suggest_name
from engine.language.document import MappingNode
from engine.language.parser import tools
from engine.language.parser.entries import ParserTable, YamlEntry

_TARGET_HINT = "write the id of an `ask` step, a machine such as `./billing.yaml`, or `{call: MACHINE, with: ...}`"


def parse_handoffs(entry: YamlEntry) -> tuple[nodes.Handoff, ...]:
    """Parse a list of step ids and machine references."""
    handoffs: dict[str, nodes.Handoff] = {}
    for handoff in entry.parse_items(_parse_handoff):
        if handoffs.setdefault(handoff.name, handoff) is not handoff:
            message = f"two hand-offs here are named `{handoff.name}`"
            entry.file.report.add_error(handoff.position, "duplicate", message, "remove or rename one")
    return tuple(handoffs.values())


def _parse_handoff(entry: YamlEntry) -> nodes.Handoff:
    if isinstance(entry.node, MappingNode):
        values = entry.parse_record(HANDOFF_KEYS, required=["call"])
        use = nodes.ToolUse(values["call"], values.get("with"))
    else:
        use = nodes.ToolUse(tools.parse_reference(entry))
        if use.reference.value.isidentifier():
            return nodes.Handoff(use.reference.value, use.reference.position)
    path = PurePosixPath(use.reference.value)
    if path.suffix.lower() not in (".yaml", ".yml"):
        raise entry.report_value_error("bad-handoff", f"cannot hand off to `{use.reference.value}`", _TARGET_HINT)
    name = re.sub(r"[^\w-]", "_", path.stem)
    position = use.reference.position
    return nodes.Handoff(name, position, nodes.CallStep(position=position, key=f"{entry.path}({name})", tool=use))


def group_handoff_targets(body: nodes.Body, report: DiagnosticReport) -> nodes.Body:
    """Move each step that a hand-off can reach from `body` into the `targets` of the first agent that reaches it."""
    if not any(isinstance(step, nodes.AskStep) and step.handoffs for step in body):
        return body
    unassigned = {step.key: step for step in body}
    steps = []
    for step in body:
        if unassigned.pop(step.key, None) is None and step.id == step.key:
            continue
        if isinstance(step, nodes.AskStep) and step.handoffs:
            step = replace(step, targets=_collect_targets(step, body, unassigned, report))
        steps.append(step)
    return tuple(steps)


def _collect_targets(
    first: nodes.AskStep, body: nodes.Body, unassigned: dict[str, nodes.Step], report: DiagnosticReport
) -> nodes.Body:
    """Return the steps that `first` reaches through any number of hand-offs, and remove them from `unassigned`."""
    steps_by_id = {step.id: step for step in body if step.id}
    group: list[nodes.Step] = [first]
    group_ids = {first.id}
    for agent in group:
        for handoff in agent.handoffs if isinstance(agent, nodes.AskStep) else ():
            name = handoff.name
            target = steps_by_id.get(name)
            if handoff.call:
                group.append(handoff.call)
            elif target is None:
                message = f"there is no step `{name}` in the same list of steps"
                report.add_error(handoff.position, "unknown-name", message, suggest_name(name, steps_by_id, "ids"))
            elif name == agent.id:
                report.add_error(handoff.position, "bad-handoff", f"`{name}` hands off to itself", "remove this entry")
            elif name in group_ids or isinstance(target, nodes.InvalidStep):
                continue
            elif not isinstance(target, nodes.AskStep):
                message = f"`{name}` is a `{target.verb}` step, which cannot receive a hand-off"
                report.add_error(handoff.position, "bad-handoff", message, _TARGET_HINT)
            elif unassigned.pop(target.key, None) is None:
                message = f"`{name}` is an earlier step, or the target of an earlier agent"
                hint = f"define the target after the agent on line {first.position.line}"
                report.add_error(handoff.position, "bad-handoff", message, hint)
            else:
                _check_group_keys(target, first, report)
                group.append(replace(target, inbox=target.inbox or first.inbox))
                group_ids.add(name)
    return tuple(group[1:])


def _check_group_keys(target: nodes.AskStep, first: nodes.AskStep, report: DiagnosticReport) -> None:
    """Report the keys of `target` that only the `first` agent of its group determines."""
    hint = f"set it on the first agent, on line {first.position.line}"
    if target.conversation and target.conversation.value != first.conversation_name:
        message = f"`{target.id}` continues the conversation of the first agent, so it cannot name another"
        report.add_error(target.conversation.position, "bad-handoff", message, hint)
    if target.max_handoffs not in (first.max_handoffs, nodes.DEFAULT_MAX_HANDOFFS):
        report.add_warning(target.position, "no-effect", "`max_handoffs` has no effect on a hand-off target", hint)
    if target.keep_cancelled and not first.keep_cancelled:
        report.add_warning(target.position, "no-effect", "`keep_cancelled` has no effect on a hand-off target", hint)


HANDOFF_KEYS: ParserTable = {"call": tools.parse_reference, "with": tools.parse_arguments}
