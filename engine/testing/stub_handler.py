"""The effect handler of a test."""

from typing import Any

from engine.language.values import Json, to_json
from engine.runtime.assumptions import get_call_names
from engine.runtime.effects import (
    AsyncOperation,
    CallModel,
    CallTool,
    Effect,
    EffectHandler,
    EffectLocation,
    ListTools,
    PromptUser,
    ReadInbox,
    ReceiveSignal,
    RequestApproval,
    ToolInvocation,
)
from engine.runtime.mcp_types import McpToolSpec
from engine.runtime.model import Done, ModelCallError, Usage
from engine.runtime.signals import Signal
from engine.runtime.tool import Tool
from engine.runtime.tool_handler import list_unapproved_capabilities
from engine.testing.call_log import CallLog, describe_model_request, try_parse_output
from engine.testing.errors import TestFailureError
from engine.testing.stub_responses import StubResponse
from engine.testing.stubs import StubSet, get_signal_names
from engine.testing.virtual_clock import VirtualClockHandler


class StubHandler(VirtualClockHandler):
    """Handles effects with `stubs`, and delegates hermetic and `real` ones to `inner`.

    It records each call in `calls`, and appends the usage of each real model request to `usages`. Any other effect
    raises `TestFailureError`.
    """

    def __init__(self, inner: EffectHandler, stubs: StubSet, usages: list[Usage]) -> None:
        super().__init__(inner)
        self._stubs = stubs
        self._usages = usages
        self._call_log = CallLog(stubs.valid_names)
        self.calls = self._call_log.calls

    async def handle_effect(self, effect: Effect[Any]) -> Any:
        match effect:
            case CallModel():
                return await self._call_model(effect)
            case PromptUser():
                return self._prompt_user(effect)
            case ListTools() if not self._stubs.requires_server(effect.server.name, effect.location.step):
                names = self._stubs.infer_server_tools(effect.server.name)
                return [McpToolSpec(name, "", {"type": "object"}) for name in names]
            case ReadInbox():
                if (payload := self._stubs.consume_message(effect.name)) is None:
                    return None
                self._call_log.add_call([effect.name], {"output": payload})
                return Signal(0, self.get_time(), payload)
            case ReceiveSignal():
                return self._receive_signal(effect)
            case RequestApproval(deadline=float()) if self._stubs.consume_expiry(
                get_call_names(effect.location, effect.invocation)
            ):
                self.expire_deadline(effect)
            case RequestApproval() if self._stubs.live and self._usages:
                self._reject_unapproved_call(effect)
            case CallTool() if not effect.invocation.is_validation:
                return await self._handle_call(effect.location, effect.invocation, lambda: self._execute_tool(effect))
        return await super().handle_effect(effect)

    async def call_machine(
        self, location: EffectLocation, invocation: ToolInvocation, operation: AsyncOperation
    ) -> Json:
        return await self._handle_call(location, invocation, operation)

    async def _handle_call(self, location: EffectLocation, invocation: ToolInvocation, execute: AsyncOperation) -> Json:
        names = get_call_names(location, invocation)
        record = self._call_log.add_call(names, {"with": invocation.arguments})
        response = self._stubs.consume_response(names)
        record["output"] = response.to_tool_output(location, invocation) if response else await execute()
        return record["output"]

    async def _call_model(self, effect: CallModel) -> Done:
        location = effect.location
        names = [location.step or location.step_prefix]
        location.budget_tracker.check_model_budget()
        record = self._call_log.add_call(names, describe_model_request(effect))
        if location.step and (stub_response := self._stubs.consume_model_response(location.step)):
            response = stub_response.to_model_response(effect)
        elif self._stubs.live or self._stubs.is_real(names):
            response = await self._call_real_model(effect)
        else:
            raise _create_missing_stub_error(location, "calls a model", "`assuming` or `real`")
        record["output"] = try_parse_output(response.message, effect.protocol)
        return response

    async def _call_real_model(self, effect: CallModel) -> Done:
        usage = Usage()  # stays unknown if the request is cancelled
        try:
            response: Done = await self.inner.handle_effect(effect)
            usage = response.usage
        except ModelCallError as error:
            usage = error.usage
            raise
        finally:
            self._usages.append(usage)
        return response

    def _reject_unapproved_call(self, effect: RequestApproval) -> None:
        """Fail the test for a `real` tool: `real` approves stubbed arguments, not those that a real model produces."""
        tool = effect.invocation.callee
        names = get_call_names(effect.location, effect.invocation)
        if isinstance(tool, Tool) and not tool.metadata.hermetic and self._stubs.is_real_and_unstubbed(names):
            hint = "add it to `assuming`"
            if not effect.approval_required:
                hint += f", or pass --allow {','.join(list_unapproved_capabilities(effect.invocation))}"
            message = f"`{effect.invocation.name}` needs approval, and this call may depend on a real model's output"
            raise TestFailureError(
                effect.location.position, f"{message}; {hint}", _describe_arguments(effect.invocation)
            )

    def _prompt_user(self, effect: PromptUser) -> Json:
        names = [effect.location.step] if effect.location.step else []
        record = self._call_log.add_call(names, {"prompt": effect.prompt})
        if not (response := self._stubs.consume_response(names)):
            raise _create_missing_stub_error(effect.location, "prompts the user", "`assuming`")
        self._apply_expiry(response, effect)
        response.raise_if_error("permission")
        record["output"] = response.to_user_response(effect.returns)
        return record["output"]

    def _receive_signal(self, effect: ReceiveSignal) -> Signal:
        names = get_signal_names(effect)
        record = self._call_log.add_call(names, {})
        if not (response := self._stubs.consume_response(names)):
            message = f"this step waits for a signal, and the test has no stub for it; add `{names[0]}` to `assuming`"
            raise TestFailureError(effect.location.position, message)
        self._apply_expiry(response, effect)
        record["output"] = response.to_signal_payload(effect)
        return Signal(0, self.get_time(), record["output"])

    def _apply_expiry(self, response: StubResponse, effect: PromptUser | ReceiveSignal) -> None:
        """Raise the `timeout` error that `response` assumes, or fail the test if no real run could have that error."""
        if not (response.expires_deadline or response.is_timeout_error):
            return
        if effect.deadline is None:
            raise TestFailureError(response.position, f"`{response.name}` cannot time out: the step has no `timeout`")
        self.expire_deadline(effect)

    async def _execute_tool(self, effect: CallTool) -> Json:
        invocation = effect.invocation
        tool = invocation.callee
        assert isinstance(tool, Tool)
        if tool.metadata.delay_parameter:
            self.advance_clock(invocation.arguments[tool.metadata.delay_parameter])
            return {}
        names = get_call_names(effect.location, invocation)
        if tool.metadata.hermetic or self._stubs.is_real(names):
            return await self.inner.handle_effect(effect)
        message = f"`{invocation.name}` would act outside the test; add `{names[0]}` to `assuming` or `real`"
        raise TestFailureError(effect.location.position, message, _describe_arguments(invocation))


def _describe_arguments(invocation: ToolInvocation) -> str:
    return f"it was called with {to_json(invocation.arguments)}"


def _create_missing_stub_error(location: EffectLocation, description: str, test_keys: str) -> TestFailureError:
    hint = f"add `{location.step}` to {test_keys}" if location.step else "give the step an id, and add it to `assuming`"
    return TestFailureError(location.position, f"this step {description}, and the test has no stub for it; {hint}")
