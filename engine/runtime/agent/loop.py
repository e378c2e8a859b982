"""The agent loop, which runs one agent with or without tools, and the prompt loop of `ask_person`."""

from collections.abc import Sequence

from msgspec.structs import replace

from engine.language import nodes
from engine.language.errors import EngineError
from engine.language.validation import SchemaValidator, ValidationError
from engine.language.values import Json, format_preview, to_json
from engine.runtime.address import CALL_DEADLINE_SUFFIX, format_request_suffix
from engine.runtime.agent import prompts
from engine.runtime.agent.citations import add_citations
from engine.runtime.agent.compaction import compact_history, count_characters
from engine.runtime.agent.inbox import read_inbox
from engine.runtime.agent.tool_protocols import TOOL_PROTOCOLS, NativeProtocol, get_default_protocol
from engine.runtime.agent.toolset import Toolset
from engine.runtime.agent.turn import ConversationTurn, HandoffTarget
from engine.runtime.effects import CallModel, CheckDeadline, EffectLocation, PromptUser
from engine.runtime.events import ModelAnswered, ModelCalled, Notice
from engine.runtime.field_validation import validate_response
from engine.runtime.model import CHARACTERS_PER_TOKEN, Citation, Done, Message, ModelRequest, PromptTooLongError
from engine.runtime.postconditions import join_reasons, list_ensure_failures
from engine.runtime.retry_state import AgentCheckpoint, AgentProgress
from engine.runtime.scope import StepScope
from engine.runtime.waits import compute_deadline, track_expiry

MAX_REPAIR_ATTEMPTS = 2
MAX_IDENTICAL_CALLS = 3  # in consecutive turns, with the same result
MAX_CONTINUATIONS = 10  # of paused turns, per step
MAX_COMPACTION_RETRIES = 4  # for one request that the provider rejects as too long
COMPACTION_THRESHOLD = 0.8  # as a fraction of `context_limit`
COMPACTION_TARGET = 0.6  # as a fraction of the length that triggered the compaction


async def execute_ask_person(step: nodes.AskPersonStep, scope: StepScope) -> Json:
    """Prompt the user until an answer satisfies `ensure`, and return it. Raises an `output` error if none does."""
    original_prompt = scope.render_redacted(step.prompt)
    returns = _resolve_returns(step, scope)
    run = scope.frame.run
    step_location = scope.get_location(step)
    deadline = await compute_deadline(run.handler, step_location, step.timeout) if step.timeout else None
    prompt = original_prompt
    for index in range(MAX_REPAIR_ATTEMPTS + 1):
        location = scope.get_location(step, format_request_suffix(index))
        with track_expiry(run, step_location, step.position):
            output = await run.handler.handle_effect(PromptUser(location, prompt, returns, deadline))
        try:
            output = await validate_response(step.returns, output, scope.frame, location)
            if not (reasons := list_ensure_failures(step, scope, output)):
                return output
        except ValidationError as error:
            reasons = error.reasons
        prompt = f"{original_prompt}\n\n{_format_repair_prompt(reasons)}"
    raise EngineError("output", join_reasons(reasons), output=output, cause_address=location.address)


class AgentLoop:
    """The state of one agent's work on `turn`. Under `retry`, the loop continues from `progress` and updates it."""

    def __init__(
        self,
        step: nodes.AskStep,
        scope: StepScope,
        toolset: Toolset | None,
        turn: ConversationTurn,
        progress: AgentProgress | None,
        examples: Sequence[tuple[str, Json]],
    ) -> None:
        model = scope.frame.model_resolver.resolve_for_step(step)
        returns = _resolve_returns(step, scope)
        self.history = list(turn.history)
        self._step = step
        self._scope = scope
        self._model = model
        self._turn = turn
        self._system = turn.system
        self._toolset = toolset
        self._task = turn.task
        self._progress = progress
        self._handoff: HandoffTarget | None = None
        self._stop_reason: str | None = None  # why the model may make no more tool calls
        if toolset:
            self._protocol = TOOL_PROTOCOLS[step.protocol or get_default_protocol(model)](toolset.specs, returns)
        else:
            self._protocol = NativeProtocol((), returns)
        # These precede the history in each request, and are neither compacted nor saved in a conversation.
        self._example_messages = [
            message
            for prompt, answer in examples
            for message in (Message("user", prompt), Message("assistant", self._protocol.format_answer(answer)))
        ]
        self._request_count = 0
        self._inbox_request_index = -1  # the latest request before which the inbox was read
        self._turn_count = 0
        self._repair_count = 0
        self._continuation_count = 0
        self._citations: list[Citation] = []
        self._repeat_counts: dict[str, int] = {}  # for each call and result of the last turn, its consecutive turns
        self._characters_per_token: float = CHARACTERS_PER_TOKEN

    async def run_turn(self) -> tuple[Json, ConversationTurn]:
        """Return the agent's output and the updated turn. After a hand-off, the output is `{handoff: NAME}`."""
        try:
            output = await self._run_to_output()
        finally:
            self._turn.conversation.unfinished_history = self.history
        next_target = self._handoff.step if self._handoff else None
        return output, replace(self._turn, history=self.history, task=self._task, next_target=next_target)

    async def _run_to_output(self) -> Json:
        """Alternate model requests and tool calls until the model gives a valid answer or hands off."""
        offer_tools = True
        if self._progress and self._progress.checkpoint:
            await self._restore_checkpoint(self._progress.checkpoint)
        while not self._handoff:
            await self._receive_messages()
            stop_reason = self._stop_reason
            location, reply = await self._request_turn(offer_tools and not stop_reason)
            if stop_reason and (reply.tool_calls or not reply.text.strip()):
                raise EngineError("limit", f"{stop_reason}, and then gave no answer", cause_address=location.address)
            if reply.tool_calls and self._toolset:
                await self._execute_turn(self._toolset, reply, location)
                offer_tools = True
                continue
            try:
                output = await validate_response(
                    self._step.returns, self._parse_output(reply), self._scope.frame, location
                )
                if not self._step.ensure or not (reasons := list_ensure_failures(self._step, self._scope, output)):
                    if not await self._supersede_answer(location):
                        return output
                    offer_tools = True
                    continue
                offer_tools = True
            except ValidationError as error:
                reasons = error.reasons
                # Only the format is wrong, and a provider can enforce the schema if no native tools are offered.
                offer_tools = type(self._protocol) is not NativeProtocol or not self._protocol.returns
            self._repair_count += 1
            if emit := self._scope.frame.run.emit:
                warning = f"the answer was rejected: {join_reasons(reasons)}"
                emit(Notice(warning, restart=True, address=location.address, step=location.step))
            if self._repair_count > MAX_REPAIR_ATTEMPTS:
                details = f"{join_reasons(reasons)} (last reply: {format_preview(reply.text, 200)})"
                message = f"no valid answer in {self._repair_count} attempts: {details}"
                raise EngineError("model", message, cause_address=location.address)
            self.history += [*_build_unknown_tool_results(reply), Message("user", _format_repair_prompt(reasons))]
        return {"handoff": self._handoff.handoff.name}

    async def _receive_messages(self) -> bool:
        """Append the messages in the step's inbox, once before each request, and return whether there were any."""
        if not self._step.inbox or self._inbox_request_index == self._request_count:
            return False
        self._inbox_request_index = self._request_count
        location = self._scope.get_location(self._step, format_request_suffix(self._request_count))
        if messages := await read_inbox(self._scope.frame.run.handler, location, self._step.inbox):
            self.history += messages
            self._save_checkpoint()  # a retry cannot receive them again
        return bool(messages)

    async def _supersede_answer(self, location: EffectLocation) -> bool:
        """Return whether messages arrived during the answer at `location`, which then counts as a turn."""
        has_turns_left = not self._stop_reason and self._turn_count + 1 < self._step.max_turns
        if not (has_turns_left and await self._receive_messages()):
            return False
        self._turn_count += 1
        if emit := self._scope.frame.run.emit:
            warning = "a message arrived in the inbox, so the agent continues"
            emit(Notice(warning, restart=True, address=location.address, step=location.step))
        return True

    async def _execute_turn(self, toolset: Toolset, reply: Message, location: EffectLocation) -> None:
        self._save_checkpoint()
        self._stop_reason = await self._execute_tool_calls(toolset, reply, location)
        self._save_checkpoint()

    def _save_checkpoint(self) -> None:
        if self._progress:
            self._progress.checkpoint = AgentCheckpoint(
                tuple(self.history),
                self._task,
                self._request_count,
                self._turn_count,
                self._repeat_counts,
                self._stop_reason,
                self._handoff,
            )

    async def _restore_checkpoint(self, checkpoint: AgentCheckpoint) -> None:
        """Continue from `checkpoint`, and complete the tool calls of the turn that it interrupted."""
        self.history = list(checkpoint.history)
        self._task = checkpoint.task
        self._request_count = checkpoint.request_count
        self._turn_count = checkpoint.turn_count
        self._repeat_counts = checkpoint.repeat_counts
        self._stop_reason = checkpoint.stop_reason
        self._handoff = checkpoint.handoff
        own_messages = self.history[self.history.index(self._task) :]
        self._citations = [citation for message in own_messages for citation in message.citations]
        if self._toolset and (reply := self.history[-1]).role == "assistant":
            location = self._scope.get_location(self._step, format_request_suffix(self._request_count - 1))
            await self._execute_turn(self._toolset, reply, location)

    async def _request_turn(self, offer_tools: bool) -> tuple[EffectLocation, Message]:
        """Request replies until one finishes the model's turn, and return it with the text of the whole turn."""
        texts = []
        while True:
            location, reply = await self._request_reply(offer_tools)
            self._citations += reply.citations
            texts.append(reply.text)
            if not reply.unfinished:
                return location, replace(reply, text="".join(texts))
            if reply.text or reply.provider_data:
                self._continuation_count += 1
                if self._continuation_count > MAX_CONTINUATIONS:
                    message = f"the provider paused the model more than {MAX_CONTINUATIONS} times in one step"
                    raise EngineError("limit", message, cause_address=location.address)
            else:
                self.history.pop()
                self._repair_count += 1
                if self._repair_count > MAX_REPAIR_ATTEMPTS:
                    message = f"no valid answer in {self._repair_count} attempts: the provider discarded the response"
                    raise EngineError("model", message, cause_address=location.address)

    async def _request_reply(self, offer_tools: bool) -> tuple[EffectLocation, Message]:
        """Send the history to the model, compacting it as needed, and append the reply to it."""
        if context_limit := self._model.context_limit:
            max_length = int(context_limit * COMPACTION_THRESHOLD * self._characters_per_token)
            max_length -= self._count_overhead_characters()
            if count_characters(self.history) > max_length:
                await self._compact_history(max_length, accepted_length=max_length)
        retry_count = 0
        while True:
            request = self._protocol.build_request(
                self._model, self._system, (*self._example_messages, *self.history), offer_tools
            )
            try:
                location, response = await self._send_request(request, self._protocol)
                break
            except PromptTooLongError:
                retry_count += 1
                if retry_count > MAX_COMPACTION_RETRIES:
                    raise
                if not await self._compact_history(count_characters(self.history)):
                    raise
        if context_limit and response.usage.input_tokens:
            request_length = count_characters(self.history) + self._count_overhead_characters()
            self._characters_per_token = min(max(request_length / response.usage.input_tokens, 1), CHARACTERS_PER_TOKEN)
        self.history.append(response.message)
        return location, response.message

    async def _execute_tool_calls(self, toolset: Toolset, reply: Message, location: EffectLocation) -> str | None:
        """Execute the calls of `reply` and append their results. Return a reason if the model may make no more."""
        results: list[Message] = []
        try:
            await toolset.execute_calls(reply.tool_calls, location, results)
        finally:  # an unfinished turn shows the calls that completed
            self.history += results
        self._turn_count += 1
        self._handoff = toolset.transfer_tools.selected
        if self._handoff:
            return None
        call_keys = [
            to_json([call.name, call.arguments, result.text])
            for call, result in zip(reply.tool_calls, results, strict=True)
        ]
        self._repeat_counts = {key: self._repeat_counts.get(key, 0) + 1 for key in call_keys}
        if self._turn_count >= self._step.max_turns:
            stop_reason = f"the model reached max_turns={self._step.max_turns}"
        elif max(self._repeat_counts.values()) >= MAX_IDENTICAL_CALLS:
            stop_reason = (
                f"the model made the same call with the same result in {MAX_IDENTICAL_CALLS} consecutive turns"
            )
        else:
            return None
        self._emit_warning(f"{stop_reason}; it gets one last turn to answer")
        self.history.append(Message("user", prompts.LAST_TURN))
        return stop_reason

    def _parse_output(self, reply: Message) -> Json:
        if reply.tool_calls:
            raise ValidationError(["there are no tools to call here"])
        output = self._protocol.parse_output(reply)
        if not self._protocol.returns and not output["text"].strip() and (self._toolset or reply.reasoning):
            raise ValidationError(["the answer was empty"])
        return output if self._protocol.returns else add_citations(output, self._model, self._citations)

    async def _send_request(self, request: ModelRequest, protocol: NativeProtocol) -> tuple[EffectLocation, Done]:
        run = self._scope.frame.run
        location = self._scope.get_location(self._step, format_request_suffix(self._request_count))
        self._request_count += 1
        if location.budget_tracker.has_time_limit:
            await run.handler.handle_effect(CheckDeadline(location.with_suffix(CALL_DEADLINE_SUFFIX)))
        if run.emit:
            run.emit(ModelCalled(request, protocol.name, address=location.address, step=location.step))
        response = await run.handler.handle_effect(CallModel(location, request, protocol))
        parsed_message = protocol.parse_tool_calls(response.message, f"call_{len(self.history)}")
        if parsed_message is not response.message:
            response = replace(response, message=parsed_message)
        if run.emit:
            run.emit(ModelAnswered(response.message, response.usage, address=location.address, step=location.step))
        return location, response

    async def _compact_history(self, trigger_length: int, accepted_length: int = 0) -> bool:
        """Compact the history to a fraction of `trigger_length`, and return whether it became shorter.

        `accepted_length` is a request length that the model is known to accept.
        """
        target_length = int(trigger_length * COMPACTION_TARGET)
        compacted = await compact_history(
            self.history, self._task, target_length, max(target_length, accepted_length), self._summarize_transcript
        )
        if count_characters(compacted) >= count_characters(self.history):
            return False
        self.history = compacted
        self._emit_warning("the history was shortened to fit the model's context")
        return True

    async def _summarize_transcript(self, transcript: str) -> str:
        request = ModelRequest(self._model, prompts.SUMMARISE, [Message("user", transcript)])
        location, response = await self._send_request(request, NativeProtocol((), None))
        if summary := response.message.text.strip():
            return summary
        message = "the history no longer fits the context, and the model gave no summary of it"
        raise EngineError("model", message, cause_address=location.address)

    def _count_overhead_characters(self) -> int:
        """Return the length of the parts of a request other than the history."""
        returns = self._protocol.returns
        example_length = count_characters(self._example_messages)
        return example_length + len(to_json([self._system, self._protocol.tools, returns and returns.schema]))

    def _emit_warning(self, message: str) -> None:
        scope = self._scope
        if emit := scope.frame.run.emit:
            emit(Notice(message, address=scope.get_step_address(self._step), step=scope.get_step_label(self._step)))


def _resolve_returns(step: nodes.AskStep | nodes.AskPersonStep, scope: StepScope) -> SchemaValidator | None:
    return step.returns.resolve_validator(scope.variables) if step.returns else None


def _format_repair_prompt(reasons: Sequence[str]) -> str:
    return prompts.REPAIR.format(reasons="\n".join(f"- {reason}" for reason in reasons))


def _build_unknown_tool_results(reply: Message) -> list[Message]:
    """Return an error result for each call of `reply`: providers reject a history in which a call has no result."""
    return [Message("tool", "Error: there is no such tool", call_id=call.id, failed=True) for call in reply.tool_calls]
