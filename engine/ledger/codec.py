"""Conversion between effects, their results and errors, and ledger records."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import msgspec
from msgspec import Struct

from engine.language.errors import EngineError, RunStoppedError
from engine.language.values import Json
from engine.ledger.records import (
    DIGEST_LENGTH,
    EffectKind,
    ErrorRecord,
    LedgerRecord,
    TimeKind,
    UsageRecord,
    compute_digest,
    encode_json,
)
from engine.runtime import effects
from engine.runtime.effects import CallModel, CallTool, Effect
from engine.runtime.mcp_types import McpToolSpec
from engine.runtime.model import Done, Message, ModelRequest, PromptTooLongError, Usage
from engine.runtime.model_attempts import ModelAttempt
from engine.runtime.redaction.redactor import Redactor
from engine.runtime.signals import Signal
from engine.runtime.tool import InvalidToolResultError, OutcomeUnknownError, UnconfirmedCallError

_MODEL_HASH_LENGTH = 4
_FINGERPRINT_LENGTH = 8


class _EffectCodec(Struct, frozen=True):
    kind: EffectKind | TimeKind
    describe_request: Callable[[Any], dict[str, Json]]
    decode_result: Callable[[bytes], Any] = msgspec.json.decode


def _describe_model_request(request: ModelRequest) -> dict[str, Json]:
    return {"system": request.system, "messages": request.messages, "tools": request.tools, "returns": request.schema}


def _describe_invocation(effect: effects.AuthorizeCall | effects.RequestApproval | CallTool) -> dict[str, Json]:
    invocation = effect.invocation
    return {"call": invocation.reference, "tool": invocation.callee.name, "with": invocation.arguments}


def _describe_question(effect: effects.PromptUser) -> dict[str, Json]:
    return {"prompt": effect.prompt, "returns": effect.returns and effect.returns.schema}


def _describe_signal(effect: effects.ReceiveSignal) -> dict[str, Json]:
    return {"signal": effect.name, "returns": effect.returns and effect.returns.schema}


def _describe_server(effect: effects.ListTools) -> dict[str, Json]:
    return {"server": effect.server.without_directory()}


# An effect that is not listed has the same result every time, and is not recorded.
_CODECS: dict[type[Effect[Any]], _EffectCodec] = {
    CallModel: _EffectCodec(
        "model", lambda effect: _describe_model_request(effect.request), msgspec.json.Decoder(Message).decode
    ),
    CallTool: _EffectCodec("tool", _describe_invocation),
    effects.AuthorizeCall: _EffectCodec("permission", _describe_invocation),
    effects.RequestApproval: _EffectCodec("approval", _describe_invocation),
    effects.PromptUser: _EffectCodec("question", _describe_question),
    effects.ListTools: _EffectCodec("listing", _describe_server, msgspec.json.Decoder(list[McpToolSpec]).decode),
    effects.GetConversationVersion: _EffectCodec("session", lambda effect: {"conversation": effect.name}),
    effects.SaveConversation: _EffectCodec("session", lambda effect: {"conversation": effect.name}),
    effects.Sleep: _EffectCodec("wait", lambda effect: {"seconds": effect.seconds}),
    # A deadline is not part of a request, so an edited duration applies to a pending wait and keeps a finished one.
    effects.ReadClock: _EffectCodec("clock", lambda effect: {}),
    effects.WaitUntil: _EffectCodec("deadline", lambda effect: {"wait": "timer"}),
    effects.ReceiveSignal: _EffectCodec("signal", _describe_signal, msgspec.json.Decoder(Signal).decode),
    effects.ReadInbox: _EffectCodec(
        "signal", lambda effect: {"signal": effect.name}, msgspec.json.Decoder(Signal | None).decode
    ),
}


def get_record_kind(effect: Effect[Any]) -> EffectKind | TimeKind:
    """Return the kind of the records of `effect`, which must be of a recorded type."""
    return "action" if type(effect) is CallTool and not effect.idempotent else _CODECS[type(effect)].kind


def describe_request(effect: Effect[Any]) -> dict[str, Json]:
    """Return the parts of the request that its result depends on, apart from the model. Secrets are not redacted."""
    return _CODECS[type(effect)].describe_request(effect)


def compute_request_hash(effect: Effect[Any], redactor: Redactor) -> bytes:
    """Return the hash that identifies the request of `effect`, or `b""` if the effect is not recorded.

    Secrets are redacted first, so that one can be rotated while a run is paused. The hash has a suffix for a model
    call (the hash of the model) and for a non-idempotent call (its fingerprint).
    """
    if not (effect_codec := _CODECS.get(type(effect))):
        return b""
    if type(effect) is CallModel:
        return compute_model_request_hash(effect.request)
    request = redactor.redact(effect_codec.describe_request(effect))
    if type(effect) is CallTool and not effect.idempotent:
        fingerprint = _hash_json([request["tool"], _normalize_arguments(request["with"])])[:_FINGERPRINT_LENGTH]
        return _hash_json(request) + fingerprint
    return _hash_json(request)


def compute_model_request_hash(request: ModelRequest) -> bytes:
    """Return the hash of a model call. It needs no redactor, because a prompt never contains a secret."""
    return _hash_json(_describe_model_request(request)) + _hash_json(request.model)[:_MODEL_HASH_LENGTH]


def iter_previous_hashes(effect: Effect[Any], redactor: Redactor) -> Iterator[bytes]:
    """Yield the hashes that the request may have been recorded with, when the same or fewer secrets were redacted."""
    if type(effect) in _CODECS and type(effect) is not CallModel:
        for previous_redactor in redactor.iter_previous_redactors():
            yield compute_request_hash(effect, previous_redactor)


def matches_request(record: LedgerRecord, request_hash: bytes, ignore_model: bool) -> bool:
    """Return whether `record` belongs to the request with `request_hash`."""
    if record.kind == "model" and not ignore_model:
        return record.request_hash == request_hash
    return record.request_hash[:DIGEST_LENGTH] == request_hash[:DIGEST_LENGTH]


def to_usage_record(effect: CallModel, usage: Usage, attempts: Sequence[ModelAttempt] = ()) -> UsageRecord:
    """Return the record of the `usage` of a model call."""
    return UsageRecord(effect.request.model.name, usage, _list_budget_addresses(effect), tuple(attempts))


def pop_embedding_usage(effect: Effect[Any]) -> UsageRecord | None:
    """Return the record of the embedding requests that `effect` has just made, if it made any."""
    model_usage = effect.location.budget_tracker.embedding_usages.pop(effect.location.address, None)
    return UsageRecord(*model_usage, _list_budget_addresses(effect)) if model_usage else None


def _list_budget_addresses(effect: Effect[Any]) -> tuple[str, ...]:
    """Return the addresses of the budgets inside the run's own that enclose `effect`."""
    return tuple(tracker.address for tracker in effect.location.budget_tracker.chain[1:])


def to_error_record(error: EngineError) -> ErrorRecord:
    """Return the serializable form of `error`."""
    return ErrorRecord(
        error.kind,
        error.message,
        error.output,
        stops_run=isinstance(error, RunStoppedError),
        prompt_too_long=isinstance(error, PromptTooLongError),
        invalid_result=isinstance(error, InvalidToolResultError),
        outcome_unknown=isinstance(error, OutcomeUnknownError),
    )


def from_error_record(record: ErrorRecord) -> EngineError:
    """Return the exception that `record` describes."""
    if record.prompt_too_long:
        return PromptTooLongError(record.message, Usage())
    if record.invalid_result:
        return InvalidToolResultError(record.message)
    if record.outcome_unknown:
        return OutcomeUnknownError(record.message)
    error_class = RunStoppedError if record.stops_run else EngineError
    return error_class(record.kind, record.message, output=record.output)


def decode_result(record: LedgerRecord, effect: Effect[Any]) -> Any:
    """Return the result in the final `record` of `effect`, or raise the recorded `EngineError`."""
    if record.kind == "action" and record.outcome == "denied":
        raise UnconfirmedCallError(record.decode_error().message)
    if record.outcome != "answered":
        raise from_error_record(record.decode_error())
    result = _CODECS[type(effect)].decode_result(record.data)
    return (
        Done(result, usage_record.usage) if record.kind == "model" and (usage_record := record.usage_record) else result
    )


def _hash_json(value: object) -> bytes:
    return compute_digest(encode_json(value))


def _normalize_arguments(value: Json) -> Json:
    """Sort keys, drop null fields and convert integral floats, so that equivalent arguments have one encoding."""
    if isinstance(value, dict):
        return {key: _normalize_arguments(item) for key, item in sorted(value.items()) if item is not None}
    if isinstance(value, list):
        return list(map(_normalize_arguments, value))
    return int(value) if isinstance(value, float) and value.is_integer() else value
