"""The cards of an expanded timeline row. Values are formatted here, so the page's scripts handle only text."""

from collections.abc import Iterator, Sequence
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from engine.inspection.collector import StepDetail
from engine.inspection.run_tree import EffectNode, StepNode
from engine.inspection.timeline import format_attempt, format_effect_title
from engine.language.text import truncate
from engine.language.values import Json, json_equals, to_json
from engine.runtime.model import Message, ModelRequest, Usage

_MAX_VALUE_LENGTH = 200_000
_MAX_FIELD_COUNT = 100  # a larger object is shown as one JSON value
_MAX_INLINE_JSON_LENGTH = 70
_PENDING_LABELS = frozendict(
    started="Started, and not known to have finished. It may still take effect.", waiting="Waiting for a reply."
)


class DisplayValue(Struct, frozen=True, omit_defaults=True):
    """A value as text, with an optional label."""

    text: str
    name: str = ""
    is_json: bool = False  # false if `text` is the content of a string


class CardSection(Struct, frozen=True, omit_defaults=True):
    """A labelled group of values."""

    label: str
    values: Sequence[DisplayValue]
    style: Literal["", "success", "failure", "muted"] = ""
    collapsed: bool = False


class DetailCard(Struct, frozen=True, omit_defaults=True):
    """The details of one effect, of a step's result, or of an iteration's accumulators."""

    sections: Sequence[CardSection]
    title: str = ""
    seconds: float | None = None
    usage: Usage | None = None
    record_seq: int | None = None  # of a model call, for fetching its request as a curl command


def format_values(value: Json, max_length: int | None = _MAX_VALUE_LENGTH) -> list[DisplayValue]:
    """Format `value` for display. An object is split into its fields, so that their strings appear unescaped."""
    if type(value) is dict and 0 < len(value) <= _MAX_FIELD_COUNT:
        return [_format_value(item, name or '""', max_length) for name, item in value.items()]
    return [_format_value(value, "", max_length)]


def build_cards(detail: StepDetail) -> list[DetailCard]:
    """Return the cards for `detail`. The caller must redact them."""
    effects = list(detail.effects.values())
    if detail.step and detail.step.is_cancelled:  # its requests are no longer pending
        effects = [effect for effect in effects if effect.record.outcome != "waiting"]
    cards = [
        _build_model_card(effect, effect.model_request) if effect.model_request else _build_effect_card(effect)
        for effect in effects
    ]
    if detail.step and (step_sections := list(_iter_step_sections(detail.step, detail.arguments, effects))):
        cards.append(DetailCard(step_sections))
    if changes := list(_iter_accumulator_sections(detail.accumulators_before, detail.accumulators_after)):
        if detail.step:
            changes = [replace(section, collapsed=True) for section in changes]
        cards.append(DetailCard(changes, "Accumulators changed in this iteration"))
    return cards


def summarize_effect(effect: EffectNode) -> Json:
    """Return the value that a collapsed row shows for `effect`."""
    record = effect.record
    if not record.is_final:
        return effect.request.get("with") or effect.request.get("signal") or effect.question
    if error := effect.error:
        return error.message
    if record.kind == "approval":
        return record.describe_decision()
    if record.kind == "model":
        response = record.decode_message()
        return response.text or "calls " + ", ".join(tool_call.name for tool_call in response.tool_calls)
    return record.decode_json()


def _format_value(value: Json, name: str, max_length: int | None = _MAX_VALUE_LENGTH) -> DisplayValue:
    is_json = not (isinstance(value, str) and value)
    text = to_json(value) if is_json else value
    if is_json and len(text) > _MAX_INLINE_JSON_LENGTH:
        text = to_json(value, indent=2)
    if max_length and len(text) > max_length + 1:
        notice = f"({len(text) - max_length:,} more characters; `engine show --format json` has them)"
        text = f"{truncate(text, max_length + 1)}\n{notice}"
    return DisplayValue(text, name, is_json)


def _format_message(message: Message, name: str) -> DisplayValue:
    tool_calls = (f"→ {call.name} {call.malformed or to_json(call.arguments)}" for call in message.tool_calls)
    attachments = (f"[attached: {attachment.name}]" for attachment in message.attachments)
    return _format_value("\n".join(filter(None, (message.text, *tool_calls, *attachments))), name)


def _build_model_card(effect: EffectNode, request: ModelRequest) -> DetailCard:
    sections = list(_iter_request_sections(request, effect.system_prompt, effect.new_messages))
    if effect.is_answered:
        sections += _iter_response_sections(effect.record.decode_message())
    else:
        sections.append(_build_unanswered_section(effect))
    if attempts := effect.attempts:
        values = [DisplayValue(format_attempt(attempt), str(number)) for number, attempt in enumerate(attempts, 1)]
        sections.append(CardSection(f"HTTP requests ({len(values):,})", values, collapsed=len(values) == 1))
    return DetailCard(sections, format_effect_title(effect), effect.record.seconds, effect.usage, effect.record.seq)


def _iter_request_sections(
    request: ModelRequest, system_prompt: str | None, new_messages: Sequence[Message]
) -> Iterator[CardSection]:
    if system_prompt:
        yield CardSection("System", format_values(system_prompt))
    if earlier_messages := request.messages[: len(request.messages) - len(new_messages)]:
        values = [_format_message(message, message.role) for message in earlier_messages]
        yield CardSection(f"Earlier messages ({len(values):,})", values, collapsed=True)
    if new_messages:
        values = [_format_message(message, "tool" if message.role == "tool" else "") for message in new_messages]
        yield CardSection("Prompt", values)
    if tools := {tool.name: f"{tool.description}\n{to_json(tool.parameters)}".strip() for tool in request.tools}:
        yield CardSection(f"Tools offered ({len(tools):,})", format_values(tools), collapsed=True)
    if request.schema:
        yield CardSection("Schema of the answer", [_format_value(request.schema, "")], collapsed=True)


def _iter_response_sections(response: Message) -> Iterator[CardSection]:
    if response.reasoning:
        yield CardSection("Reasoning", format_values(response.reasoning), "muted")
    if response.text:
        yield CardSection("Answer", format_values(response.text), "success")
    if response.tool_calls:
        values = [_format_value(call.malformed or call.arguments, call.name) for call in response.tool_calls]
        yield CardSection("Calls", values, "success")


def _build_effect_card(effect: EffectNode) -> DetailCard:
    record = effect.record
    title = format_effect_title(effect)
    if record.kind in ("signal", "deadline"):
        return _build_wait_card(effect)
    if record.kind == "question":
        request_section = CardSection("Question", format_values(effect.question))
    else:
        request_section = CardSection("Arguments", format_values(effect.arguments))
    if not effect.is_answered:
        return DetailCard([request_section, _build_unanswered_section(effect)], title)
    if record.kind == "approval":
        return DetailCard([request_section, CardSection("Decision", format_values(summarize_effect(effect)))], title)
    label = "Answer" if record.kind == "question" else "Result"
    result_section = CardSection(label, format_values(record.decode_json()), "success")
    return DetailCard([request_section, result_section], title, record.seconds)


def _build_wait_card(effect: EffectNode) -> DetailCard:
    """A wait that has ended normally has no card, because the output of its step is the payload."""
    title = f"signal {effect.request['signal']}" if effect.record.kind == "signal" else "timer"
    if effect.error:
        return DetailCard([_build_unanswered_section(effect)], title)
    return DetailCard([CardSection("Status", format_values("Waiting."), "muted")], title)


def _build_unanswered_section(effect: EffectNode) -> CardSection:
    if error := effect.error:
        return _build_error_section(error.kind, error.message)
    return CardSection("Status", format_values(_PENDING_LABELS[effect.record.outcome]), "muted")


def _build_error_section(kind: str, message: str) -> CardSection:
    return CardSection(f"{kind.capitalize()} error", format_values(message), "failure")


def _iter_step_sections(step: StepNode, arguments: Json, effects: Sequence[EffectNode]) -> Iterator[CardSection]:
    """Yield the step's arguments and result, unless the cards of its `effects` already show them."""
    last_effect = effects[-1] if effects else None
    if arguments is not None and not last_effect:
        yield CardSection("Arguments", format_values(arguments))
    if step.is_queued:
        yield CardSection("Status", format_values("Not started: all `concurrency` slots are occupied."), "muted")
        return
    if error := step.handled_error:
        yield CardSection(f"Handled {error['kind']} error", format_values(error["message"]), "failure")
    if step.error:
        effect_error = last_effect and last_effect.error
        if not effect_error or effect_error.message != step.error["message"]:
            yield _build_error_section(step.error["kind"], step.error["message"])
    elif not step.finished:
        if step.is_cancelled:
            yield CardSection("Status", format_values("Cancelled by a timeout or by a failed branch."), "muted")
        elif not last_effect:
            yield CardSection("Status", format_values("Not finished."), "muted")
    elif not last_effect or step.output != last_effect.record.decode_json():
        yield CardSection("Output", format_values(step.output), "success")


def _iter_accumulator_sections(before: dict[str, Json], after: dict[str, Json]) -> Iterator[CardSection]:
    unchanged = {}
    for name, new in after.items():
        old = before[name]
        if json_equals(old, new):
            unchanged[name] = new
        elif type(old) is type(new) and isinstance(old, list | str) and json_equals(new[: len(old)], old):
            yield CardSection(name, [_format_value(new[len(old) :], "appended")], "success")
        else:
            yield CardSection(name, [_format_value(old, "before"), _format_value(new, "after")], "success")
    if unchanged:
        yield CardSection(f"Unchanged ({len(unchanged)})", format_values(unchanged), collapsed=True)
