"""The effect handler of a live run, which uses real models, tools, users and timers."""

import asyncio
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from engine.language.errors import EngineError
from engine.language.values import Json
from engine.runtime.clock import Clock, SystemClock
from engine.runtime.concurrency import TimeoutManager, run_concurrently
from engine.runtime.conversations import SessionHandler, SessionStore
from engine.runtime.effects import (
    AsyncOperation,
    AuthorizeCall,
    BranchRunner,
    CallModel,
    CallTool,
    CheckDeadline,
    CheckRepeat,
    Effect,
    EffectLocation,
    GetConversationVersion,
    ListTools,
    PromptUser,
    ReadClock,
    ReadConversation,
    ReadInbox,
    ReceiveSignal,
    RequestApproval,
    SaveConversation,
    SaveUnfinishedTurn,
    Sleep,
    ToolInvocation,
    WaitUntil,
    YieldControl,
)
from engine.runtime.embeddings import EmbeddingBackend
from engine.runtime.events import EventListener
from engine.runtime.mcp_types import McpClient
from engine.runtime.memory_store import MemoryStore
from engine.runtime.model_client import ModelBackend
from engine.runtime.model_handler import ModelHandler
from engine.runtime.redaction.redactor import Redactor
from engine.runtime.signals import WaitStore
from engine.runtime.tool_handler import ToolHandler
from engine.runtime.user_handler import UserHandler, UserPrompter
from engine.runtime.wait_handler import WaitHandler


class LiveHandler:
    """An `EffectHandler` that dispatches to a model, a tool, a user, a session and a wait handler, and redacts errors.

    Without `prompter`, effects that need a user raise `InputRequiredError`. Without `session`, conversations last for
    one run. `mcp_client` is required only for a machine that uses MCP tools. Without `wait_store`, timers block.

    Without `strict_budgets`, no call waits for a budget's capacity or checks a deadline, as in the Temporal histories
    of release 0.2.0.
    """

    def __init__(
        self,
        model_backend: ModelBackend,
        workspace: Path,
        data_directory: Path,
        source_files: frozenset[Path],
        redactor: Redactor,
        emit: EventListener | None = None,
        prompter: UserPrompter | None = None,
        mcp_client: McpClient | None = None,
        session: SessionStore | None = None,
        memory_store: MemoryStore | None = None,
        strict_budgets: bool = True,
        wait_store: WaitStore | None = None,
        clock: Clock | None = None,
        deps: object = None,
        embedding_backend: EmbeddingBackend | None = None,
        use_embeddings: bool = True,
    ) -> None:
        self.workspace = workspace
        self.redactor = redactor
        self._timeouts = TimeoutManager()
        self._strict_budgets = strict_budgets
        model_handler = ModelHandler(model_backend, redactor, emit, self._timeouts if strict_budgets else None)
        tool_handler = ToolHandler(
            workspace,
            data_directory,
            source_files,
            redactor,
            mcp_client,
            memory_store,
            emit,
            deps,
            embedding_backend,
            use_embeddings,
        )
        self._clock = clock or SystemClock()
        wait_handler = WaitHandler(self._clock, wait_store, redactor, self._timeouts)
        user_handler = UserHandler(prompter, redactor, self._timeouts, self._clock)
        session_handler = SessionHandler(session)
        self._dispatch_table: dict[type[Effect[Any]], Callable[[Any], Awaitable[Any]]] = {
            CallModel: model_handler.call_model,
            AuthorizeCall: tool_handler.authorize_call,
            CallTool: tool_handler.call_tool,
            CheckRepeat: _reject_repeat,
            ListTools: tool_handler.list_tools,
            RequestApproval: user_handler.request_approval,
            PromptUser: user_handler.prompt_user,
            GetConversationVersion: session_handler.get_version,
            ReadConversation: session_handler.read_conversation,
            SaveConversation: session_handler.save_conversation,
            SaveUnfinishedTurn: session_handler.save_unfinished_turn,
            Sleep: wait_handler.sleep,
            ReadClock: wait_handler.read_clock,
            WaitUntil: wait_handler.wait_until,
            ReceiveSignal: wait_handler.receive_signal,
            ReadInbox: wait_handler.read_inbox,
            YieldControl: _yield_control,
            CheckDeadline: self._check_deadline,
        }

    async def handle_effect(self, effect: Effect[Any]) -> Any:
        if type(effect) is CallTool and effect.wake_time is not None:
            await self._clock.sleep_until(effect.wake_time)
            return {}
        try:
            return await self._dispatch_table[type(effect)](effect)
        except EngineError as error:
            self.redactor.redact_error(error)
            raise

    async def run_branches(
        self, location: EffectLocation, run_branch: BranchRunner, branch_count: int, concurrency: int
    ) -> list[Json]:
        return await run_concurrently(run_branch, branch_count, concurrency)

    async def run_with_timeout(
        self, location: EffectLocation, seconds: float, timeout_error: EngineError, operation: AsyncOperation
    ) -> Json:
        return await self._timeouts.run_with_timeout(seconds, timeout_error, operation)

    async def call_machine(
        self, location: EffectLocation, invocation: ToolInvocation, operation: AsyncOperation
    ) -> Json:
        return await operation()

    async def _check_deadline(self, _: CheckDeadline) -> None:
        if self._strict_budgets:
            await self._timeouts.expire_overdue_timeouts()


async def _reject_repeat(effect: CheckRepeat) -> bool:
    if effect.doubt:
        raise effect.doubt
    return False


async def _yield_control(_: YieldControl) -> None:
    await asyncio.sleep(0)
