"""Serialization of responses and expectations as a `verifies` case: the inverse of `stub_responses`."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from math import inf

import yaml

from engine.language import limits
from engine.language.errors import EngineError, ErrorKind
from engine.language.validation import ValidationError
from engine.language.values import Json, json_equals, to_json
from engine.runtime.agent.tool_protocols import NativeProtocol
from engine.runtime.effects import CallModel
from engine.runtime.model import Done, Message, ToolCall
from engine.testing.stub_responses import SPECIAL_KEYS

_PLAIN_SCALAR = re.compile(r"[A-Za-z_$][A-Za-z0-9_ ./-]*")  # text that YAML 1.1 and 1.2 parse identically
_MAX_MESSAGE_LENGTH = 200


def format_case(
    name: str, inputs: Json, stubs: Mapping[str, list[Json]], expectation: dict[str, Json], comments: Iterable[str]
) -> str:
    """Return a YAML list item for `verifies`, preceded by `comments`."""
    assuming = {stub_name: _collapse_responses(responses) for stub_name, responses in stubs.items()}
    fields = {"test": name, "given": inputs, "assuming": assuming}
    case = {key: value for key, value in fields.items() if value != {}} | expectation
    text = yaml.dump([case], None, _CaseDumper, default_flow_style=None, sort_keys=False, allow_unicode=True, width=inf)
    if len(text.encode()) > limits.FILE_BYTES:
        comments = [*comments, f"A machine file is limited to {limits.FILE_BYTES // limits.MIB} MiB; shorten this."]
    return "".join(f"# {' '.join(comment.split())}\n" for comment in dict.fromkeys(comments)) + text


def build_expectation(output: Json, error: EngineError | None, with_step: bool) -> dict[str, Json]:
    """Return the `expect_error`, `expect` or `assert` key that matches a run's `error` or `output`."""
    if error:
        # The quoted reply is specific to one tool protocol, and the test may use another.
        message = error.message.partition(" (last reply: ")[0][:_MAX_MESSAGE_LENGTH]
        step = {"step": error.step} if error.step and with_step else {}
        return {"expect_error": {"kind": error.kind, **step, "message": message}}
    return {"assert": [f"output == {to_json(output)}"]} if output in (None, {}) else {"expect": output}


def build_error_stub(error: EngineError, default_kind: ErrorKind) -> Json:
    """Return the `$error` response for `error`, omitting its kind if that is `default_kind`."""
    return {"$error": error.message if error.kind == default_kind else {"kind": error.kind, "message": error.message}}


def build_model_stub(response: Done, effect: CallModel) -> Json:
    """Return the stub for a model's `response`. It includes `$usage` only for quantities that a budget limits."""
    stub = _build_message_stub(effect.protocol.parse_tool_calls(response.message, ""), effect.protocol)
    tracker = effect.location.budget_tracker
    usage = {
        key: amount
        for key in ("tokens", "cost")
        if tracker.find_limiting_tracker(key) and (amount := getattr(response.usage, key))
    }
    return stub | {"$usage": usage} if usage else stub


def _build_message_stub(message: Message, protocol: NativeProtocol) -> dict[str, Json]:
    if message.tool_calls:
        calls = [_build_call_stub(call) for call in message.tool_calls]
        return {"$call": calls[0] if len(calls) == 1 else calls}
    with suppress(ValidationError):
        output: dict[str, Json] = protocol.parse_output(message)
        if (message.text.strip() or not protocol.tools) and output.keys().isdisjoint(SPECIAL_KEYS):
            return output
    return {"$text": message.text}


def _build_call_stub(call: ToolCall) -> Json:
    # No tool accepts `$malformed`, so the stubbed call is rejected as the malformed one was.
    return {"tool": call.name, "with": call.arguments if call.malformed is None else {"$malformed": call.malformed}}


def _collapse_responses(responses: list[Json]) -> Json:
    """Return a single mapping if all `responses` equal it, and otherwise the list."""
    first = responses[0]
    return first if isinstance(first, dict) and all(json_equals(first, other) for other in responses) else responses


class _CaseDumper(yaml.SafeDumper):
    """Emits no aliases, indents sequences, and quotes any string that YAML versions parse differently."""

    def ignore_aliases(self, data: Json) -> bool:
        return True

    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        super().increase_indent(flow, False)

    def represent_text(self, text: str) -> yaml.Node:
        return self.represent_scalar("tag:yaml.org,2002:str", text, None if _PLAIN_SCALAR.fullmatch(text) else '"')


_CaseDumper.add_representer(str, _CaseDumper.represent_text)
