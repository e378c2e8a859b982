"""Building the requests that a paused run waits on, and converting replies to records."""

from collections.abc import Mapping, Sequence
from typing import Any

from engine.language.diagnostics import format_names
from engine.language.errors import UsageError
from engine.language.times import format_deadline
from engine.language.validation import SchemaValidator, ValidationError
from engine.language.values import TOO_DEEP_MESSAGE, Json, format_preview, is_too_deep
from engine.ledger.codec import iter_previous_hashes
from engine.ledger.history import RunHistory
from engine.ledger.records import ErrorRecord, Invalidation, LedgerRecord, RecordOutcome, get_call_fingerprint
from engine.runtime.agent.output_parser import TEXT_OUTPUT_VALIDATOR
from engine.runtime.approvals import validate_edits
from engine.runtime.effects import CallTool, Effect, PromptUser, ReceiveSignal, RequestApproval, WaitUntil
from engine.runtime.inputs import parse_typed_text
from engine.runtime.pauses import Reply, Request
from engine.runtime.redaction.redactor import Redactor

_DECISIONS_BY_KIND = frozendict(
    approval=("approve", "deny"), question=("answer", "deny"), doubt=("approve", "answer", "deny")
)
_MAX_RESULT_PREVIEW_LENGTH = 500


class AcceptedReply(Reply, frozen=True):
    """A reply that a server accepted before its request's deadline, so it applies even after that has passed."""


def build_pending_request(effect: Effect[Any], record: LedgerRecord, redactor: Redactor) -> Request:
    """Return the request for an `effect` whose `record` is not final.

    Its id is the record's sequence number, so a reply never matches a later request at the same address.
    """
    request_id = str(record.seq)
    address = effect.location.address
    step = effect.location.step
    if isinstance(effect, WaitUntil):
        return Request(request_id, "timer", address, step, "waiting for a timer", deadline=effect.deadline)
    if isinstance(effect, ReceiveSignal):
        prompt = f"waiting for the signal `{effect.name}`"
        returns = effect.returns.schema if effect.returns else None
        return Request(
            request_id, "signal", address, step, prompt, returns=returns, deadline=effect.deadline, signal=effect.name
        )
    if isinstance(effect, PromptUser):
        schema = (effect.returns or TEXT_OUTPUT_VALIDATOR).schema
        return Request(request_id, "question", address, step, effect.prompt, returns=schema, deadline=effect.deadline)
    assert isinstance(effect, RequestApproval | CallTool)
    tool = effect.invocation.name
    arguments = redactor.redact(effect.invocation.arguments)
    if isinstance(effect, RequestApproval):
        prompt = f"`{tool}` needs approval"
        if effect.warning:
            prompt += f", because {effect.warning}"
        if effect.rejection:
            prompt += f"; the edit was rejected: {redactor.redact(effect.rejection)}"
        return Request(
            request_id,
            "approval",
            address,
            step,
            prompt,
            tool,
            arguments,
            effect.edits_schema,
            deadline=effect.deadline,
        )
    outputs = effect.invocation.callee.outputs
    prompt = _format_in_doubt_prompt(effect, record, redactor)
    return Request(request_id, "doubt", address, step, prompt, tool, arguments, outputs.schema if outputs else None)


def stage_replies(
    history: RunHistory, pending_requests: Sequence[Request], replies: Sequence[Reply], redactor: Redactor
) -> None:
    """Stage a record in `history` for each of `replies`.

    Raises `UsageError` if a reply does not select exactly one of `pending_requests`, or is invalid for that request.
    """
    unanswered = {request.id: request for request in pending_requests if request.kind in _DECISIONS_BY_KIND}
    if replies and pending_requests and not unanswered:
        raise UsageError(f"the run has no request to {replies[0].verdict}: it is {pending_requests[0].prompt}")
    for reply in replies:
        request = unanswered.pop(_resolve_request_id(reply, unanswered))
        is_accepted = isinstance(reply, AcceptedReply)
        if request.deadline is not None and not is_accepted and history.clock() >= request.deadline:
            raise UsageError(
                f"request {request.id} expired at its deadline, {format_deadline(request.deadline)}; "
                "resume the run without a reply to continue with the `timeout` error"
            )
        decisions = _DECISIONS_BY_KIND[request.kind]
        if reply.verdict not in decisions:
            subject = f"the {request.kind} {format_preview(request.prompt)}"
            raise UsageError(f"cannot {reply.verdict} {subject}; {' or '.join(decisions)} it")
        if (
            reply.value is not None
            and reply.verdict != "answer"
            and (request.kind, reply.verdict) != ("approval", "approve")
        ):
            raise UsageError(f"cannot {reply.verdict} the {request.kind} {request.id} with edited arguments")
        if request.kind == "doubt" and reply.verdict == "approve":
            history.stage_invalidation(Invalidation("approved", [request.address]))
            continue
        record = history.current_records[request.address]
        outcome, data = _convert_reply(reply, request)
        history.stage_record(
            record.kind,
            redactor.redact(data),
            outcome=outcome,
            address=record.address,
            request_hash=record.request_hash,
        )


def _format_in_doubt_prompt(call: CallTool, record: LedgerRecord, redactor: Redactor) -> str:
    tool = call.invocation.name
    if reason := record.doubt_reason:
        return f"`{tool}` may have taken effect: {reason}"
    if record.outcome != "waiting":
        return f"`{tool}` had started when the run stopped, and may have finished"
    fingerprints = map(get_call_fingerprint, iter_previous_hashes(call, redactor))
    qualifier = "these" if get_call_fingerprint(record.request_hash) in fingerprints else "different"
    prompt = f"`{tool}` was called with {qualifier} arguments before the edit"
    if record.data == b"null":
        return prompt
    return f"{prompt}, and gave {record.data.decode()[:_MAX_RESULT_PREVIEW_LENGTH]}"


def _resolve_request_id(reply: Reply, pending_requests: Mapping[str, Request]) -> str:
    if not pending_requests:
        raise UsageError(f"the run has no pending request to {reply.verdict}")
    if reply.request is None and len(pending_requests) > 1:
        raise UsageError(
            f"{len(pending_requests)} requests are pending; select one with --request: {format_names(pending_requests)}"
        )
    if reply.request is not None and reply.request not in pending_requests:
        raise UsageError(
            f"request `{reply.request}` is not pending; pending requests: {format_names(pending_requests)}"
        )
    return reply.request or next(iter(pending_requests))


def _convert_reply(reply: Reply, request: Request) -> tuple[RecordOutcome, object]:
    """Return the outcome and the data of the record for `reply`."""
    if request.kind == "approval":
        try:
            edits = validate_edits(reply.value, request.returns) if reply.value is not None else None
        except ValidationError as error:
            raise UsageError(f"the edit to request {request.id} is invalid: {error}") from None
        return "answered", edits or reply.verdict == "approve"
    if reply.verdict == "answer":
        value = _parse_answer(reply.value, request)
        if is_too_deep(value):
            raise UsageError(f"the answer to request {request.id} is {TOO_DEEP_MESSAGE}")
        return "answered", value
    if request.kind == "question":
        return "denied", ErrorRecord("permission", "the person declined to answer")
    return "denied", ErrorRecord("tool", f"`{request.tool}` may not have finished, and the user chose to fail it")


def _parse_answer(value: Json, request: Request) -> Json:
    """Validate `value` against `request.returns`.

    If exactly one field is expected, its bare value is accepted. A string is parsed as the declared type.
    """
    if request.returns is None:
        value = parse_typed_text(value, {}) if isinstance(value, str) else value
        return value if isinstance(value, dict) else {"result": value}
    validator = SchemaValidator(request.returns, validate_formats=request.kind == "question")
    if isinstance(value, str) and isinstance(parsed := parse_typed_text(value, {}), dict):
        expects_text = validator.schema == TEXT_OUTPUT_VALIDATOR.schema
        if not expects_text or parsed.keys() == {"text"}:
            value = parsed
    field_names = validator.required or list(validator.properties)
    if not isinstance(value, dict) and len(field_names) == 1:
        (name,) = field_names
        value = {name: parse_typed_text(value, validator.properties[name]) if isinstance(value, str) else value}
    try:
        return validator.validate(value)
    except ValidationError as error:
        hint = f"; expected an object with {format_names(validator.properties)}" if validator.properties else ""
        raise UsageError(f"the answer to request {request.id} is invalid: {error}{hint}") from None
