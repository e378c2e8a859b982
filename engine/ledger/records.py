"""The ledger's record types. Their serialized names and the hash chain are part of the store's format."""

import time
from collections.abc import Callable, Sequence
from hashlib import sha256
from itertools import chain
from typing import Literal

import msgspec
from msgspec import Struct, field
from msgspec.json import decode
from msgspec.structs import astuple, replace

from engine.language.errors import ErrorKind
from engine.language.nodes import Budget, Capability
from engine.language.values import Json, to_json
from engine.runtime.model import Message, Usage
from engine.runtime.model_attempts import ModelAttempt
from engine.runtime.pauses import Request
from engine.runtime.redaction.redactor import TokenizedValue
from engine.runtime.signals import Signal

# A plain assignment, because `get_args` returns nothing for a `type` alias.
RunStatus = Literal["running", "paused", "failed", "interrupted", "cancelled", "done"]

# An `abort` notes a model call that was cancelled after it was sent. It is no result, so a replay ignores it.
# A `reuse` marks a call that took its result from an earlier attempt, so that a resume does not report it again.
type LifecycleKind = Literal["start", "setup", "end", "void", "abort", "reuse"]
type RaceKind = Literal["fork", "timer"]
# An `action` is a non-idempotent tool call, and a `listing` is an MCP server's list of tools.
type EffectKind = Literal["model", "tool", "action", "permission", "approval", "question", "listing", "session", "wait"]
# A `clock` is the reading that a deadline is computed from, and a `deadline` is the timer of a `wait` step.
type TimeKind = Literal["clock", "deadline", "signal"]
type RecordKind = LifecycleKind | RaceKind | EffectKind | TimeKind
# Lifecycle records have the outcome `noted`.
type RecordOutcome = Literal["noted", "started", "waiting", "answered", "failed", "denied"]

DIGEST_LENGTH = 16  # bytes

encode_json = msgspec.json.Encoder().encode
_encode_msgpack = msgspec.msgpack.Encoder().encode


class UsageRecord(Struct, frozen=True, omit_defaults=True):
    """The usage of one model call, and the addresses of the step and machine budgets that it counts against."""

    model: str | None
    usage: Usage
    budget_addresses: tuple[str, ...] = field(default=(), name="meters")
    attempts: tuple[ModelAttempt, ...] = ()  # empty for a custom client, on a cluster, and in format 1


class ErrorRecord(Struct, frozen=True, omit_defaults=True):
    """An error that an effect raised. The flags select its exception class."""

    kind: ErrorKind
    message: str
    output: Json = None
    stops_run: bool = False
    prompt_too_long: bool = field(default=False, name="too_long")
    invalid_result: bool = field(default=False, name="unusable")  # the tool ran, but its result was rejected
    outcome_unknown: bool = False


class RaceResult(Struct, omit_defaults=True):
    """The outcome of concurrent branches of which one failed, or of a timeout that expired."""

    failed_index: int | None = field(default=None, name="failed")  # the branch that failed first
    started_count: int = field(default=0, name="begun")
    # The addresses at which work was cancelled. The value is the `started_count` of a fork, and 0 for an effect.
    cancellation_points: dict[str, int] = field(default_factory=dict, name="cuts")
    cause_addresses: list[str] = field(default_factory=list, name="blame")  # of the errors that lost the race


class RunConfig(Struct, frozen=True, omit_defaults=True):
    """The options with which a run was started or resumed."""

    file: str
    workspace: str
    default_model: str
    model: str | None = None
    models: dict[str, str] = field(default_factory=dict)
    allow: tuple[Capability, ...] = ()
    budget: Budget | None = None
    session: str | None = None
    snapshot_hash: str = field(default="", name="pins")  # covers machines, includes, schemas and tool descriptions
    engine_version: str | None = None  # None up to release 0.2.0
    sdk_clients: tuple[str, ...] = ()  # the keys of the `clients` option
    lineage: tuple[str, ...] = ()  # of a copied run: the ids of the runs that it descends from, and then its own
    cache: int = 0  # the repeat number under which responses are cached, or 0 if the cache is off
    assumed_results: dict[str, Json] = field(default_factory=dict)  # by the name of a tool or a step


class RunEndRecord(Struct, frozen=True, omit_defaults=True):
    """How a run stopped. Another record follows it only if the run is resumed."""

    status: RunStatus
    output: Json = None
    error: Json = None
    # The results that caused `error`.
    cause_addresses: tuple[str, ...] = field(default=(), name="blame")
    # The results that a user supplied for in-doubt calls, and that may have caused `error`.
    suspect_addresses: tuple[str, ...] = field(default=(), name="suspect")
    requests: tuple[Request, ...] = ()
    # If set, the pending requests are these slices of the previous pause's requests followed by `requests`.
    request_slices: tuple[tuple[int, int], ...] = ()

    def to_delta(self, previous_requests: Sequence[Request]) -> RunEndRecord:
        """Return this record without `previous_requests`, which would make the ledger quadratic in their number."""
        previous_indexes = {request.id: index for index, request in enumerate(previous_requests)}
        new_requests: list[Request] = []
        slices: list[tuple[int, int]] = []
        for request in self.requests:
            index = previous_indexes.get(request.id)
            if index is None or previous_requests[index] != request:
                index = len(previous_requests) + len(new_requests)
                new_requests.append(request)
            start = slices.pop()[0] if slices and slices[-1][1] == index else index
            slices.append((start, index + 1))
        if len(new_requests) == len(self.requests):
            return self
        return replace(self, requests=tuple(new_requests), request_slices=tuple(slices))

    def apply_delta(self, previous_requests: Sequence[Request]) -> RunEndRecord:
        """Return this record with all its pending requests. It is the inverse of `to_delta`."""
        if not self.request_slices:
            return self
        candidates = (*previous_requests, *self.requests)
        requests = chain.from_iterable(candidates[start:stop] for start, stop in self.request_slices)
        return replace(self, requests=tuple(requests), request_slices=())


CANCELLED_END = RunEndRecord("cancelled", error={"kind": "failed", "message": "the run was cancelled", "step": None})
# Format 1 stored a cancellation as an interruption with exactly this error, so the error's text cannot change.
_FORMAT_1_CANCELLED_END = replace(CANCELLED_END, status="interrupted")


class Invalidation(Struct, frozen=True):
    """Invalidates the current records at `addresses`, so that their effects can be executed again."""

    reason: Literal["retried", "approved", "edited", "retracted"] = field(name="why")
    addresses: list[str]


_decode_usage_record = msgspec.json.Decoder(UsageRecord).decode
_decode_message = msgspec.json.Decoder(Message).decode


class LedgerRecord(Struct, frozen=True):
    """One entry of a run's ledger. The latest record with an address is the current one for that address.

    `data` is JSON whose type depends on `kind` and `outcome`. Read it with the matching `decode_*` method.
    """

    seq: int
    timestamp: float = field(name="at")
    kind: RecordKind
    outcome: RecordOutcome
    address: str
    request_hash: bytes = field(name="request")  # the request itself is rebuilt by executing the pure steps again
    data: bytes
    usage_data: bytes | None = field(name="spend")  # a `UsageRecord` as JSON, if a model was called
    seconds: float
    chain_hash: bytes = field(name="chain")  # covers the other fields and the previous record's `chain_hash`

    @property
    def is_final(self) -> bool:
        """Whether the effect has a result or an error."""
        return self.outcome in ("answered", "failed", "denied")

    @property
    def doubt_reason(self) -> str | None:
        """Why a `waiting` action is in doubt. After an edit there is none, and the data is the earlier result."""
        data = self.decode_json() if self.kind == "action" and self.outcome == "waiting" else None
        return data if isinstance(data, str) else None

    @property
    def usage_record(self) -> UsageRecord | None:
        return _decode_usage_record(self.usage_data) if self.usage_data else None

    @property
    def raw_data(self) -> msgspec.Raw:
        """The stored JSON, for embedding in other JSON without decoding it."""
        return msgspec.Raw(self.data)

    def decode_json(self) -> Json:
        """Return the data of any record as plain JSON values, with the stored field names."""
        return decode(self.data)

    def describe_decision(self) -> str:
        """Return the decision in an answered `approval` record, with any edits."""
        decision = self.decode_json()
        if isinstance(decision, dict):
            return f"approved with the edits {to_json(decision)}"
        return "approved" if decision else "denied"

    def decode_message(self) -> Message:
        """Return the response in an answered `model` record."""
        return _decode_message(self.data)

    @property
    def has_signal(self) -> bool:
        """Whether the record consumed a signal. That of an empty inbox did not."""
        return self.kind == "signal" and self.outcome == "answered" and self.data != b"null"

    def decode_signal(self) -> Signal:
        """Return the signal in a record that `has_signal`."""
        return decode(self.data, type=Signal)

    def decode_error(self) -> ErrorRecord:
        """Return the error in the record of an effect that failed or was denied."""
        return decode(self.data, type=ErrorRecord)

    def decode_race(self) -> RaceResult:
        """Return the outcome in a failed `fork` or `timer` record."""
        return decode(self.data, type=RaceResult)

    def decode_inputs(self) -> TokenizedValue:
        """Return the inputs, and the variables that `env:` inputs read, in a `start` record."""
        return decode(self.data, type=TokenizedValue)

    def decode_config(self) -> RunConfig:
        """Return the options in a `setup` record."""
        return decode(self.data, type=RunConfig)

    def decode_invalidation(self) -> Invalidation:
        """Return the invalidation in a `void` record."""
        return decode(self.data, type=Invalidation)

    def decode_end(self) -> RunEndRecord:
        """Return how the run stopped, from an `end` record."""
        end_record = decode(self.data, type=RunEndRecord)
        return CANCELLED_END if end_record == _FORMAT_1_CANCELLED_END else end_record

    def is_chained_to(self, previous: LedgerRecord | None) -> bool:
        """Return whether `chain_hash` matches this record's fields and `previous`."""
        return self.chain_hash == _compute_chain_hash(previous, astuple(self)[:-1])


def create_record(
    previous: LedgerRecord | None,
    kind: RecordKind,
    data: object = None,
    outcome: RecordOutcome = "noted",
    address: str = "",
    request_hash: bytes = b"",
    usage_record: UsageRecord | None = None,
    seconds: float = 0.0,
    clock: Callable[[], float] = time.time,
) -> LedgerRecord:
    """Return the record that follows `previous`, with a timestamp from `clock` and with `data` encoded as JSON."""
    seq = previous.seq + 1 if previous else 0
    usage_data = encode_json(usage_record) if usage_record else None
    fields = (seq, clock(), kind, outcome, address, request_hash, encode_json(data), usage_data, seconds)
    return LedgerRecord(*fields, _compute_chain_hash(previous, fields))


def compute_digest(content: bytes) -> bytes:
    """Return the first `DIGEST_LENGTH` bytes of the SHA-256 of `content`."""
    return sha256(content).digest()[:DIGEST_LENGTH]


def get_call_fingerprint(request_hash: bytes) -> bytes:
    """Return the suffix of `request_hash` that covers only the tool name and the normalized arguments."""
    return request_hash[DIGEST_LENGTH:]


def _compute_chain_hash(previous: LedgerRecord | None, fields: tuple[object, ...]) -> bytes:
    return compute_digest((previous.chain_hash if previous else b"") + _encode_msgpack(fields))
