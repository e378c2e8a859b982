"""LLM agents as YAML machines: checked before they run, tested offline, resumable after a kill."""

# These imports are lazy because pytest loads this package's plugin in every project that it runs in.
lazy import engine.runtime.events as events
lazy from engine.api import (
    Machine,
    acancel_run,
    afork_run,
    aresume,
    asend_signal,
    cancel_run,
    check,
    fork_run,
    get_run,
    list_runs,
    load,
    resume,
    send_signal,
    stream_resume,
)
lazy from engine.execution.result import Result
lazy from engine.execution.run_details import RunDetails
lazy from engine.language.diagnostics import Diagnostic
lazy from engine.language.errors import EngineError, InvalidMachine, UsageError
lazy from engine.language.version import VERSION as __version__
lazy from engine.ledger.store import RunMetadata
lazy from engine.runtime.events import Notice, ReasoningDelta, TextDelta
lazy from engine.runtime.model import Attachment, Done, Error, Message, ModelRequest, ToolCall, ToolSpec, Usage
lazy from engine.runtime.model_client import ModelClient
lazy from engine.runtime.pauses import Reply, Request
lazy from engine.runtime.tool import OutcomeUnknownError
lazy from engine.tools.context import Context

__all__ = [
    "Attachment",
    "Context",
    "Diagnostic",
    "Done",
    "EngineError",
    "Error",
    "InvalidMachine",
    "Machine",
    "Message",
    "ModelClient",
    "ModelRequest",
    "Notice",
    "OutcomeUnknownError",
    "ReasoningDelta",
    "Reply",
    "Request",
    "Result",
    "RunDetails",
    "RunMetadata",
    "TextDelta",
    "ToolCall",
    "ToolSpec",
    "Usage",
    "UsageError",
    "__version__",
    "acancel_run",
    "afork_run",
    "aresume",
    "asend_signal",
    "cancel_run",
    "check",
    "events",
    "fork_run",
    "get_run",
    "list_runs",
    "load",
    "resume",
    "send_signal",
    "stream_resume",
]
