"""The effect handler of a fuzzed run."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

from msgspec import UNSET, Struct

from engine.language import nodes
from engine.language.diagnostics import Position
from engine.language.errors import BaseError, EngineError
from engine.language.validation import SchemaValidator
from engine.language.values import Json
from engine.runtime.address import (
    INPUTS_VALIDATION_SUFFIX,
    RETURNS_VALIDATION_SUFFIX,
    is_attachment_address,
    is_examples_address,
)
from engine.runtime.agent.output_parser import TEXT_OUTPUT_VALIDATOR
from engine.runtime.agent.prompts import NO_MORE_TRANSFERS
from engine.runtime.agent.transfer_tools import TransferToolSpec
from engine.runtime.assumptions import get_call_names
from engine.runtime.effects import (
    AsyncOperation,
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
)
from engine.runtime.mcp_types import McpToolSpec
from engine.runtime.program import Program
from engine.runtime.signals import Signal
from engine.runtime.tool import Tool
from engine.testing.fuzz.generator import NoMatchingValueError, ValueGenerator
from engine.testing.fuzz.seeds import SeedValues
from engine.testing.stub_responses import SPECIAL_KEYS, StubResponse, build_empty_value
from engine.testing.stubs import get_signal_names, list_mcp_references
from engine.testing.virtual_clock import VirtualClockHandler

_MAX_DRAWS_PER_RUN = 400  # after this many, every step repeats its last response
_INBOX_MESSAGE = "A message from the user."
_INJECTED_FAILURE = {"$error": "injected failure"}

type _Responder = Literal["model", "user", "tool"]


class GenerationError(BaseError):
    """No value can be generated at `position`, so the run cannot continue. This is not a finding."""

    def __init__(self, position: Position, reason: str) -> None:
        super().__init__(reason)
        self.position = position
        self.reason = reason


class _StepState(Struct):
    """The last response generated for one step."""

    varies: bool  # if false the response is reused on every call, which simulates a model stuck in a loop
    response: Json = UNSET

    def is_reusable(self, validator: SchemaValidator | None) -> bool:
        """Return whether `response` is still valid. A templated `enum` changes between calls."""
        return self.response is _INJECTED_FAILURE or validator is None or validator.is_valid(self.response)


class _NoTimeoutHandler(HandlerWrapper):
    """Ignores wall-clock timeouts, so that findings do not depend on system load. The virtual clock still applies."""

    async def run_with_timeout(
        self, location: EffectLocation, seconds: float, timeout_error: EngineError, operation: AsyncOperation
    ) -> Json:
        return await operation()


class FuzzHandler(VirtualClockHandler):
    """Generates model, user and tool responses from their schemas, and executes nothing.

    The simulated model hands off, but calls no tools: any result of such a call is only an observation, so none
    could be a finding. Raises `GenerationError` where it cannot generate a response.
    """

    def __init__(self, inner: EffectHandler, program: Program, generator: ValueGenerator, seeds: SeedValues) -> None:
        super().__init__(_NoTimeoutHandler(inner))
        self._program = program
        self._generator = generator
        self._seeds = seeds
        self._step_states: dict[tuple[str, Position, _Responder], _StepState] = {}
        self._inject_failures = generator.draw_one_in(3)  # in a minority of runs, or few would reach later steps
        self.call_count = 0
        self.generated_positions: set[Position] = set()  # where generation succeeded

    def generate_inputs(self) -> Json:
        """Return inputs that match the machine's input schema."""
        return self._generate_value(self._program.inputs, self._program.machine.inputs.position)

    async def handle_effect(self, effect: Effect[Any]) -> Any:
        location = effect.location
        match effect:
            case CallModel():
                location.budget_tracker.check_model_budget()
                response = self._draw_handoff(effect) or self._get_response(location, "model", effect.protocol.returns)
                return response.to_model_response(effect)
            case PromptUser() | RequestApproval() | ReceiveSignal() if effect.deadline and self._draw_expiry():
                self.expire_deadline(effect)
            case ReadInbox():
                has_message = self._generator.draw_count < _MAX_DRAWS_PER_RUN and self._generator.draw_one_in(4)
                return Signal(0, self.get_time(), _INBOX_MESSAGE) if has_message else None
            case ReceiveSignal():
                return Signal(0, self.get_time(), self._draw_payload(effect))
            case PromptUser():
                return self._get_response(location, "user", effect.returns).to_user_response(effect.returns)
            case CallTool() if effect.invocation.is_validation:
                return await self._run_validators(effect)
            case CallTool() if not is_examples_address(location.address):
                return self._call_tool(effect)
            case ListTools():
                references = list_mcp_references(self._program)
                names = {reference.tool for reference in references if reference.server == effect.server.name}
                return [McpToolSpec(name, "", {"type": "object"}) for name in sorted(filter(None, names))]
        return await super().handle_effect(effect)

    def _draw_handoff(self, effect: CallModel) -> StubResponse | None:
        """Return a response that hands off, or None if the agent answers."""
        names = [tool.name for tool in effect.protocol.tools if isinstance(tool, TransferToolSpec)]
        # After a rejected hand-off the model answers, since a model that never does is not a finding.
        if not names or effect.request.messages[-1].text.endswith(NO_MORE_TRANSFERS):
            return None
        if self._generator.draw_count >= _MAX_DRAWS_PER_RUN or not self._generator.draw_one_in(2):
            return None
        self.call_count += 1
        call = {"$call": {"tool": self._generator.draw_choice(names)}}
        return StubResponse(effect.location.step or "model", call, effect.location.position)

    async def _run_validators(self, effect: CallTool) -> Json:
        """Discard the run if a class rejects a generated value, as opposed to one that the machine computed."""
        result = await self.inner.handle_effect(effect)
        address = effect.location.address
        if "reasons" in result and (address == INPUTS_VALIDATION_SUFFIX or address.endswith(RETURNS_VALIDATION_SUFFIX)):
            self.generated_positions.discard(effect.location.position)
            reason = f"the validators of `{effect.invocation.name}` reject every generated value; give it `examples`"
            raise GenerationError(effect.location.position, reason)
        return result

    def _draw_expiry(self) -> bool:
        """Return whether a deadline passes before the reply or the signal that it races."""
        return self._generator.draw_count < _MAX_DRAWS_PER_RUN and self._generator.draw_one_in(3)

    def _draw_payload(self, effect: ReceiveSignal) -> Json:
        """Without `returns`, reuse a test's stub, because random fields would give false positives."""
        if effect.returns:
            validator = effect.returns
            payload = self._get_response(effect.location, "user", validator).value
            return validator.validate_and_prune(payload)
        names = [name.rpartition(".")[2] for name in get_signal_names(effect)]
        payloads = [payload for name in names for payload in self._seeds.stub_responses.get(name, ())]
        return self._generator.draw_choice(payloads) if payloads else {}

    def _call_tool(self, effect: CallTool) -> Json:
        location = effect.location
        tool = effect.invocation.callee
        assert isinstance(tool, Tool)
        if tool.metadata.delay_parameter:
            self.advance_clock(effect.invocation.arguments[tool.metadata.delay_parameter])
            return {}
        validator = self._find_output_validator(location, tool)
        generate = partial(self._generate_tool_output, effect, tool, validator)
        return self._get_response(location, "tool", validator, generate).to_tool_output(location, effect.invocation)

    def _get_response(
        self,
        location: EffectLocation,
        responder: _Responder,
        validator: SchemaValidator | None,
        generate: Callable[[], Json] | None = None,
    ) -> StubResponse:
        """Return a new response, an injected failure, or the step's previous response."""
        self.call_count += 1
        key = location.step_prefix, location.position, responder
        if (state := self._step_states.get(key)) is None:
            state = self._step_states[key] = _StepState(varies=self._generator.draw_one_in(2))
        should_vary = state.varies and self._generator.draw_count < _MAX_DRAWS_PER_RUN
        if state.response is UNSET or should_vary or not state.is_reusable(validator):
            if responder != "user" and self._inject_failures and self._generator.draw_one_in(3):
                state.response = _INJECTED_FAILURE
            elif generate:
                state.response = generate()
            else:
                state.response = self._generate_value(validator or TEXT_OUTPUT_VALIDATOR, location.position)
        return StubResponse(location.step or responder, state.response, location.position)

    def _generate_tool_output(self, effect: CallTool, tool: Tool, validator: SchemaValidator | None) -> Json:
        if is_attachment_address(effect.location.address):
            return {"name": "a.png", "media_type": "image/png", "data": ""}
        if validator is None:
            return self._draw_stub_response(effect)
        output = self._generate_value(validator, effect.location.position)
        if tool.metadata.validate_output and not self._inject_failures:
            try:
                tool.metadata.validate_output(effect.invocation.arguments, output)
            except EngineError:  # reset the exit code or status to its default, which means success
                defaults = build_empty_value(validator.schema)
                output |= {name: value for name, value in defaults.items() if type(value) is int}
        return output

    def _draw_stub_response(self, effect: CallTool) -> Json:
        """Reuse a test's stub for a tool with no output schema, where random fields would give false positives."""
        names = [name.rpartition(".")[2] for name in get_call_names(effect.location, effect.invocation)]
        if responses := [response for name in names for response in self._seeds.stub_responses.get(name, ())]:
            return self._generator.draw_choice(responses)
        reason = f"`{effect.invocation.name}` declares no result; give it a return type, or stub it in a test"
        raise GenerationError(effect.location.position, reason)

    def _find_output_validator(self, location: EffectLocation, tool: Tool) -> SchemaValidator | None:
        """Return the tool's output schema, or else the `outputs` of a machine whose last step calls it.

        Standard tools declare their outputs in the second way.
        """
        if tool.outputs and (tool.outputs.properties or tool.outputs.schema.get("additionalProperties")):
            return tool.outputs
        for program in self._program.list_reachable_programs():
            last_step = program.machine.steps[-1]
            if isinstance(last_step, nodes.CallStep) and last_step.position == location.position:
                return program.outputs
        return None

    def _generate_value(self, validator: SchemaValidator, position: Position) -> Json:
        try:
            value = self._generator.generate_value(validator)
        except NoMatchingValueError:
            raise GenerationError(position, "no generated value matches this schema; give it `examples`") from None
        self.generated_positions.add(position)
        if isinstance(value, dict):
            return {key: item for key, item in value.items() if key not in SPECIAL_KEYS}
        return value
