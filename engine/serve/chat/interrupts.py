"""Converting pending requests to AG-UI interrupts, and resume entries to replies."""

from datetime import UTC, datetime
from http import HTTPStatus

from ag_ui import core as ag_ui
from msgspec import Struct
from starlette.exceptions import HTTPException

from engine.language.validation import Schema
from engine.language.values import Json, json_equals
from engine.runtime.pauses import Reply, Request
from engine.serve.http import convert_request_data

_REASONS_BY_KIND = frozendict(approval="confirmation", doubt="confirmation", question="input_required")


class _ApprovalPayload(Struct, frozen=True, forbid_unknown_fields=True, rename="camel"):
    approved: bool
    edited_args: dict[str, Json] | None = None


def build_interrupt(run_id: str, request: Request, tool_call_id: str | None) -> ag_ui.Interrupt:
    """Return the interrupt for `request`. `tool_call_id` is that of its call, if the client has been sent one."""
    return ag_ui.Interrupt(
        id=f"{run_id}:{request.id}",
        reason="tool_call" if tool_call_id else _REASONS_BY_KIND[request.kind],
        message=request.prompt,
        tool_call_id=tool_call_id,
        response_schema=request.returns if request.kind == "question" else _build_approval_schema(request),
        expires_at=None if request.deadline is None else datetime.fromtimestamp(request.deadline, UTC).isoformat(),
        metadata={"kind": request.kind, "tool": request.tool, "arguments": request.arguments} if request.tool else None,
    )


def parse_interrupt_id(interrupt_id: str) -> tuple[str, str]:
    """Return the run id and the request id. Raises HTTP 422 if `interrupt_id` has another format."""
    run_id, _, request_id = interrupt_id.rpartition(":")
    if not run_id:
        raise HTTPException(HTTPStatus.UNPROCESSABLE_ENTITY, "`interruptId` must be the `id` of an interrupt")
    return run_id, request_id


def convert_resume_entry(entry: ag_ui.ResumeEntry, request: Request) -> Reply:
    """Return the reply to `request`. Raises HTTP 422 for a malformed payload."""
    if entry.status == "cancelled":
        return request.deny()
    if request.kind == "question":
        return request.answer(entry.payload)
    payload = convert_request_data(entry.payload, _ApprovalPayload, "payload")
    if not payload.approved:
        return request.deny()
    # A client may send all the arguments, including unchanged ones that are not editable.
    edits = {
        name: value
        for name, value in (payload.edited_args or {}).items()
        if name not in request.arguments or not json_equals(value, request.arguments[name])
    }
    return request.approve(edits)


def _build_approval_schema(request: Request) -> Schema:
    schema: Schema = {"type": "object", "properties": {"approved": {"type": "boolean"}}, "required": ["approved"]}
    if request.kind == "approval" and request.returns:
        schema["properties"]["editedArgs"] = {"type": "object", "properties": request.returns["properties"]}
        schema |= {key: request.returns[key] for key in ("$defs", "definitions") if key in request.returns}
    return schema
