"""The `ask` verb: it acquires the step's conversation, and runs the loop of each agent that the turn is handed to."""

from collections.abc import Awaitable, Callable, Sequence
from itertools import count

from msgspec import Struct
from msgspec.structs import replace

from engine.language import nodes
from engine.language.expressions import Constant
from engine.language.values import Json
from engine.runtime.address import REPEAT_SUFFIX, build_iteration_prefix, format_request_suffix
from engine.runtime.agent.examples import select_examples
from engine.runtime.agent.handoff_graph import Agent, build_routes
from engine.runtime.agent.loop import AgentLoop
from engine.runtime.agent.toolset import Toolset
from engine.runtime.agent.transfer_tools import TransferTools
from engine.runtime.agent.turn import ConversationTurn, HandoffTarget, Transfer
from engine.runtime.conversations import Conversation
from engine.runtime.effects import CheckRepeat
from engine.runtime.invocation import MachineExecutor, read_attachments
from engine.runtime.model import Message
from engine.runtime.program import Program
from engine.runtime.retry_state import AgentProgress, AttemptLog
from engine.runtime.scope import StepScope


class Interpreter(Struct, frozen=True):
    """The functions of the interpreter that an agent calls back. They are passed, because it imports this module."""

    execute_body: Callable[[nodes.Body, StepScope], Awaitable[Json]]
    execute_machine: MachineExecutor


async def execute_ask(step: nodes.AskStep, scope: StepScope, interpreter: Interpreter) -> Json:
    """Return the validated output of `step`, or of the agent that it hands off to.

    Raises a `model` error if the model fails or gives no valid answer, and a `limit` error if it never answers.
    """
    transfer = scope.frame.transfer
    if transfer and transfer.receiver.step is step:
        scope = scope.with_transfer(None)
    else:
        transfer = None
    attachments = await read_attachments(step, scope, interpreter.execute_machine) if step.attach else ()
    prompt = Message("user", scope.render_redacted(step.prompt), attachments=attachments)
    system = scope.render_redacted(step.system) if step.system else None
    progress = await _find_progress(step, scope, (system, prompt)) if step.is_agent else None
    if progress and progress.output is not None and not transfer:
        scope.variables["steps"].update(progress.target_outputs)
        return progress.output
    execution = _AskExecution(step, _enter_progress(scope, progress), interpreter, system, prompt, progress)
    if transfer:
        output, transfer.result = await execution.continue_turn(transfer)
        return output
    if step.conversation is None:
        return await execution.start_turn(Conversation())
    run = scope.frame.run
    location = scope.get_location(step)
    async with run.conversations.acquire_conversation(step.conversation.value, run.handler, location) as conversation:
        return await execution.start_turn(conversation)


async def _find_progress(
    step: nodes.AskStep, scope: StepScope, prompts: tuple[str | None, Message]
) -> AgentProgress | None:
    """Return what the earlier attempts of an enclosing `retry` did in `step`, or None outside a `retry`."""
    if not (retry_state := scope.frame.retry_state):
        return None
    progress = retry_state.get_agent_progress(scope.get_step_address(step), prompts)
    first_request = scope.get_location(step, format_request_suffix(0))
    check = CheckRepeat(first_request.with_suffix(REPEAT_SUFFIX), first_request.address)
    if progress.checkpoint is not None and await scope.frame.run.handler.handle_effect(check):
        return AgentProgress(prompts, AttemptLog())  # the ledger is from release 0.2.0, which restarted the agent
    return progress


def _enter_progress(scope: StepScope, progress: AgentProgress | None) -> StepScope:
    retry_state = scope.frame.retry_state
    return scope.with_retry_state(replace(retry_state, log=progress.log)) if retry_state and progress else scope


class _AskExecution(Struct, frozen=True):
    """One execution of `step`, with its rendered `system` and `prompt`."""

    step: nodes.AskStep
    scope: StepScope
    interpreter: Interpreter
    system: str | None
    prompt: Message
    progress: AgentProgress | None

    async def start_turn(self, conversation: Conversation) -> Json:
        """Answer `prompt`, and add the turn to `conversation` if that succeeds."""
        history = [*conversation.messages, self.prompt]
        conversation.unfinished_history = history
        conversation.keep_cancelled |= self.step.keep_cancelled
        turn = ConversationTurn(conversation, history, self.prompt, None, self.step.max_handoffs)
        output, turn = await (self._run_group(turn) if self.step.handoffs else self._run_loop(turn, ()))
        conversation.messages = turn.history
        conversation.unfinished_history = None
        conversation.system = turn.system
        if self.progress:
            self.progress.output = output
        return output

    async def continue_turn(self, transfer: Transfer) -> tuple[Json, ConversationTurn]:
        """Continue the turn that another agent has handed to this step."""
        if transfer.targets is None and self.step.handoffs:
            remaining_handoffs = min(transfer.turn.remaining_handoffs, self.step.max_handoffs)
            return await self._run_group(replace(transfer.turn, remaining_handoffs=remaining_handoffs))
        return await self._run_loop(transfer.turn, transfer.targets or ())

    async def _run_loop(
        self, turn: ConversationTurn, targets: Sequence[HandoffTarget]
    ) -> tuple[Json, ConversationTurn]:
        """Run this step's own agent until it answers, or hands off to one of `targets`."""
        step = self.step
        if self.prompt.text != turn.task.text or self.prompt.attachments not in ((), turn.task.attachments):
            turn = replace(turn, history=[*turn.history, self.prompt])
        turn = replace(turn, system=self.system if step.system else turn.conversation.system)
        toolset = None
        if step.tools or targets:
            transfer_tools = TransferTools(targets, self.scope, can_transfer=turn.remaining_handoffs > 0)
            toolset = await Toolset.from_step(step, self.scope, self.interpreter.execute_machine, transfer_tools)
        examples = await select_examples(step, self.scope, self.prompt.text) if step.examples else ()
        return await AgentLoop(step, self.scope, toolset, turn, self.progress, examples).run_turn()

    async def _run_group(self, turn: ConversationTurn) -> tuple[Json, ConversationTurn]:
        """Run the active agent of this step's group, and then each agent that the turn is handed to."""
        first = Agent(self.scope.frame.program, self.step, self.step)
        conversation_name = turn.conversation.name
        target = self._find_active_target(first, turn)
        for index in count():
            receiver = first.find_receiver(target, conversation_name)
            assert receiver
            targets = None if isinstance(target, nodes.CallStep) else self._list_targets(receiver, conversation_name)
            if index == 0 and target is self.step:
                output, turn = await self._run_loop(turn, targets or ())
            else:
                output, turn = await self._transfer_turn(target, Transfer(receiver, turn, targets), index)
            if turn.next_target is None:
                break
            target = turn.next_target
            turn = replace(turn, next_target=None, remaining_handoffs=turn.remaining_handoffs - 1)
        target_outputs = {step.id: output if step is target else None for step in self.step.targets if step.id}
        self.scope.variables["steps"].update(target_outputs)
        if self.progress:
            self.progress.target_outputs = target_outputs
        *earlier_messages, last_message = turn.history
        if receiver and last_message.agent is None:
            turn = replace(turn, history=[*earlier_messages, replace(last_message, agent=receiver.id)])
        return output, turn

    def _find_active_target(self, first: Agent, turn: ConversationTurn) -> nodes.Step:
        """Return the step that leads to the agent that had the conversation last, or else the first agent."""
        routes = build_routes(first, turn.conversation.name)
        targets = (routes[message.agent] for message in reversed(turn.history) if message.agent in routes)
        target = next(targets, self.step)
        return target if self._is_enabled(target) else self.step

    def _list_targets(self, agent: Agent, conversation_name: str | None) -> list[HandoffTarget]:
        return [
            HandoffTarget(handoff, step, receiver)
            for handoff, step, receiver in agent.iter_handoffs(conversation_name)
            if self._is_enabled(step)
        ]

    def _is_enabled(self, target: nodes.Step) -> bool:
        return target is self.step or target.condition is None or bool(target.condition.evaluate(self.scope.variables))

    async def _transfer_turn(self, target: nodes.Step, transfer: Transfer, index: int) -> tuple[Json, ConversationTurn]:
        """Execute `target` as the group's agent number `index`."""
        if target is self.step:  # these keys of the first agent already enclose the whole group
            target = replace(self.step, condition=None, let=None, on_error=None, budget=None, retry=None, timeout=None)
            transfer.receiver = replace(transfer.receiver, step=target)
        elif isinstance(target, nodes.CallStep) and target.tool.arguments is None:
            target = self._forward_inputs(target, transfer.receiver.program)
        scope = self.scope.create_nested(build_iteration_prefix(self.scope.get_step_address(self.step), index))
        output = await self.interpreter.execute_body((target,), scope.with_transfer(transfer))
        return output, transfer.result or transfer.turn

    def _forward_inputs(self, call: nodes.CallStep, callee: Program) -> nodes.CallStep:
        """Return `call` with those of this machine's inputs that `callee` also declares."""
        inputs = self.scope.variables["input"]
        arguments = {name: inputs[name] for name in callee.inputs.properties if inputs.get(name) is not None}
        return replace(call, tool=replace(call.tool, arguments=Constant(arguments, call.position)))
