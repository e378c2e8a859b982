"""Recording of a run as a `verifies` case."""

from collections.abc import Awaitable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from msgspec import UNSET, Struct

from engine.language.errors import EngineError, ErrorKind, RunStoppedError
from engine.language.values import Json
from engine.runtime.address import get_ask_address, is_attachment_address, is_examples_address
from engine.runtime.agent import prompts
from engine.runtime.assumptions import get_call_names
from engine.runtime.effects import (
    AsyncOperation,
    BranchRunner,
    CallModel,
    CallTool,
    Effect,
    EffectHandler,
    EffectLocation,
    HandlerWrapper,
    ListTools,
    PromptUser,
    ReadInbox,
    ReceiveSignal,
    RequestApproval,
    ToolInvocation,
)
from engine.runtime.model import Done, PromptTooLongError
from engine.runtime.tool import Tool
from engine.testing import case_writer
from engine.testing.stubs import get_signal_names


class _RecordedCall(Struct):
    """An effect or a machine call, and its response in the format of `assuming`."""

    names: list[str]  # most specific first
    default_error_kind: ErrorKind  # of an `$error` that is only a message
    response: Json = UNSET  # while it is pending
    children: list[_RecordedCall] | None = None  # a list if a test can execute it without a stub: a machine or a timer
    missing_id_comment: str | None = None  # set if the step needs an id before a test can stub it
    failed: bool = False
    omitted: bool = False

    def record_error(self, error: EngineError) -> None:
        self.response = case_writer.build_error_stub(error, self.default_error_kind)
        self.failed = True


# For each recorder, the list that receives the calls of the current branch or called machine.
_current_calls: ContextVar[Mapping[CaseRecorder, list[_RecordedCall]]] = ContextVar("current_calls")


class CaseRecorder(HandlerWrapper):
    """Records the responses of one run, in the order in which a test consumes them: branches in source order."""

    def __init__(self, inner: EffectHandler) -> None:
        super().__init__(inner)
        self._root_calls: list[_RecordedCall] = []
        self._comments: list[str] = []
        self._too_long_requests: dict[str, _RecordedCall] = {}  # by the address of the `ask` step

    def format_case(self, name: str, inputs: Json, output: Json, error: EngineError | None) -> str:
        """Return a `verifies` item that expects `output` or `error`, with comments on what a test cannot reproduce."""
        stubs, comments = self._build_stubs()
        # An error names the nearest step with an id, which changes when ids are added or branches are serialized.
        expectation = case_writer.build_expectation(output, error, with_step=not comments)
        return case_writer.format_case(name, inputs, stubs, expectation, comments)

    def format_failing_case(self, name: str, inputs: Json) -> str:
        """Return a `verifies` item that fails for as long as the recorded run does."""
        stubs, comments = self._build_stubs()
        return case_writer.format_case(name, inputs, stubs, {"assert": ["output is defined"]}, comments)

    async def handle_effect(self, effect: Effect[Any]) -> Any:
        match effect:
            case CallModel():
                return await self._call_model(effect)
            case PromptUser():
                call = self._add_prompt(effect.location, "permission")
                return await _record_response(call, self.inner.handle_effect(effect))
            case ReadInbox():
                message = await self.inner.handle_effect(effect)
                self._add_call(_RecordedCall([effect.name], "timeout", message and message.payload))
                return message
            case ReceiveSignal():
                call = self._add_call(_RecordedCall(get_signal_names(effect), "timeout"))
                signal = await _record_response(call, self.inner.handle_effect(effect))
                call.response = signal.payload
                return signal
            case CallTool() if is_examples_address(effect.location.address):
                pass  # a test ranks the examples itself
            case CallTool() if not effect.invocation.is_validation:
                return await self._call_tool(effect)
            case RequestApproval():
                return await self._request_approval(effect)
        try:
            return await self.inner.handle_effect(effect)
        except EngineError:
            if isinstance(effect, ListTools):
                self._comments.append(f"The MCP server `{effect.server.name}` failed to start; in a test it does not.")
            raise

    async def call_machine(
        self, location: EffectLocation, invocation: ToolInvocation, operation: AsyncOperation
    ) -> Json:
        children: list[_RecordedCall] = []
        call = self._add_call(_RecordedCall(get_call_names(location, invocation), "tool", children=children))
        with self._redirect_calls(children):
            return await _record_response(call, self.inner.call_machine(location, invocation, operation))

    async def run_with_timeout(
        self, location: EffectLocation, seconds: float, timeout_error: EngineError, operation: AsyncOperation
    ) -> Json:
        calls = self._get_current_calls()
        start_index = len(calls)
        try:
            return await self.inner.run_with_timeout(location, seconds, timeout_error, operation)
        except EngineError as error:
            _fail_pending_calls(calls[start_index:], error)
            raise

    async def run_branches(
        self, location: EffectLocation, run_branch: BranchRunner, branch_count: int, concurrency: int
    ) -> list[Json]:
        calls_by_branch: list[list[_RecordedCall]] = [[] for _ in range(branch_count)]
        finished_indexes: set[int] = set()
        failed_indexes: set[int] = set()

        async def record_branch(index: int) -> Json:
            with self._redirect_calls(calls_by_branch[index]):
                try:
                    output = await run_branch(index)
                except EngineError:
                    failed_indexes.add(index)
                    raise
            finished_indexes.add(index)
            return output

        def get_last_index() -> int:
            """Return the last branch that a test runs: it stops at the first that does not finish."""
            return next((index for index in range(branch_count) if index not in finished_indexes), branch_count - 1)

        try:
            return await self.inner.run_branches(location, record_branch, branch_count, concurrency)
        except EngineError as error:
            if get_last_index() not in failed_indexes:
                _fail_pending_calls(calls_by_branch[get_last_index()], error)
                self._comments.append(
                    f"At {_format_file_and_line(location)}, a later branch failed first. A test runs branches in "
                    "order, so here the call that was cancelled gets that error."
                )
            raise
        finally:
            for calls in calls_by_branch[: get_last_index() + 1]:
                self._get_current_calls().extend(calls)

    async def _call_model(self, effect: CallModel) -> Done:
        call = self._add_prompt(effect.location, "model")
        ask_address = get_ask_address(effect.location.address)
        # A test's prompts are never too long, so it needs neither the rejected request nor the summary that follows.
        if rejected_call := self._too_long_requests.pop(ask_address, None):
            rejected_call.omitted = True
            call.omitted = effect.request.system == prompts.SUMMARISE
        try:
            response: Done = await _record_response(call, self.inner.handle_effect(effect))
        except EngineError as error:
            call.omitted |= error.kind == "budget"  # the test's own budget rejects this call
            if isinstance(error, PromptTooLongError):
                self._too_long_requests[ask_address] = call
            elif isinstance(error, RunStoppedError):
                self._comments.append("The run exhausted its budget. A test has only the machine file's `budget`.")
            raise
        call.response = case_writer.build_model_stub(response, effect)
        return response

    async def _call_tool(self, effect: CallTool) -> Json:
        tool = effect.invocation.callee
        assert isinstance(tool, Tool)
        names = get_call_names(effect.location, effect.invocation)
        call = self._add_call(_RecordedCall(names, "tool", children=[] if tool.metadata.delay_parameter else None))
        try:
            output = await _record_response(call, self.inner.handle_effect(effect))
        except EngineError as error:
            # A test validates a stubbed exit code or status as the tool did. The capability identifies these tools,
            # because replayed tools have no `validate_output`.
            if tool.metadata.capability in ("shell", "http") and error.output is not None:
                call.response = error.output
            raise
        if is_attachment_address(effect.location.address):
            call.response = output | {"data": ""}  # only a real model would read the bytes
        return output

    async def _request_approval(self, effect: RequestApproval) -> Json:
        """Record a denial as the call's error, since a test grants every approval."""
        call = _RecordedCall(get_call_names(effect.location, effect.invocation), "tool")
        try:
            if not (approved := await self.inner.handle_effect(effect)):
                denial = EngineError("permission", f"the call of `{effect.invocation.name}` was denied by the user")
                self._add_call(call).record_error(denial)
        except EngineError as error:
            self._add_call(call).record_error(error)
            raise
        return approved

    def _add_prompt(self, location: EffectLocation, default_error_kind: ErrorKind) -> _RecordedCall:
        if location.step:
            return self._add_call(_RecordedCall([location.step], default_error_kind))
        step_id = f"step_{location.position.line}_{location.position.column}"
        comment = f"First give the step at {_format_file_and_line(location)} `id: {step_id}`."
        names = [location.step_prefix + step_id]
        return self._add_call(_RecordedCall(names, default_error_kind, missing_id_comment=comment))

    def _add_call(self, call: _RecordedCall) -> _RecordedCall:
        self._get_current_calls().append(call)
        return call

    def _get_current_calls(self) -> list[_RecordedCall]:
        return _current_calls.get({}).get(self, self._root_calls)

    @contextmanager
    def _redirect_calls(self, calls: list[_RecordedCall]) -> Iterator[None]:
        token = _current_calls.set({**_current_calls.get({}), self: calls})
        try:
            yield
        finally:
            _current_calls.reset(token)

    def _build_stubs(self) -> tuple[dict[str, list[Json]], list[str]]:
        """Return the responses by stub name, and the comments to put above the case."""
        calls = list(_iter_stubbed_calls(self._root_calls, _find_stubbed_machines(self._root_calls)))
        stubs: dict[str, list[Json]] = {}
        for call in calls:
            if call.response is not UNSET:
                stubs.setdefault(call.names[0], []).append(call.response)
        comments = [call.missing_id_comment for call in calls if call.missing_id_comment]
        if any(call.response is UNSET for call in calls):
            comments.append("The run ended before every call had a response.")
        return stubs, comments + self._comments


async def _record_response(call: _RecordedCall, response: Awaitable[Json]) -> Json:
    try:
        call.response = await response
    except EngineError as error:
        call.record_error(error)
        raise
    return call.response


def _find_stubbed_machines(calls: list[_RecordedCall]) -> set[str]:
    """Return the names of the called machines that must be stubbed as a unit, because a step in them has no id."""
    executable = [call for call in _iter_calls(calls) if call.children is not None]
    names = {call.names[0] for call in executable if any(child.missing_id_comment for child in call.children or ())}
    names -= {call.names[0] for call in executable if call.failed}  # stubbing the failure would hide its cause
    while True:  # a machine that shares a name with a stub would consume its responses, so it is stubbed too
        stub_names = {call.names[0] for call in _iter_stubbed_calls(calls, names)}
        conflicting_names = {call.names[0] for call in executable if stub_names.intersection(call.names)} - names
        if not conflicting_names:
            return names
        names |= conflicting_names


def _iter_stubbed_calls(calls: list[_RecordedCall], stubbed_machines: set[str]) -> Iterator[_RecordedCall]:
    for call in calls:
        if call.children is not None and call.names[0] not in stubbed_machines:
            yield from _iter_stubbed_calls(call.children, stubbed_machines)
        elif not call.omitted:
            yield call


def _iter_calls(calls: list[_RecordedCall]) -> Iterator[_RecordedCall]:
    for call in calls:
        yield call
        yield from _iter_calls(call.children or [])


def _fail_pending_calls(calls: list[_RecordedCall], error: EngineError) -> None:
    """Record `error` as the response of each call that it cancelled."""
    for call in _iter_calls(calls):
        if call.response is UNSET:
            call.record_error(error)


def _format_file_and_line(location: EffectLocation) -> str:
    return f"{Path(location.position.file).name}:{location.position.line}"
