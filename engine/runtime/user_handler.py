"""Prompting a user for approvals and answers in a live run."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Protocol

from engine.language.errors import EngineError
from engine.language.validation import Schema, SchemaValidator, ValidationError
from engine.language.values import Json
from engine.runtime.agent.output_parser import TEXT_OUTPUT_VALIDATOR
from engine.runtime.approvals import validate_edits
from engine.runtime.clock import Clock
from engine.runtime.concurrency import TimeoutManager
from engine.runtime.effects import PromptUser, RequestApproval
from engine.runtime.redaction.redactor import Redactor
from engine.runtime.tool import Arguments
from engine.runtime.tool_handler import list_unapproved_capabilities, needs_approval
from engine.runtime.waits import create_deadline_error


class InputRequiredError(EngineError):
    """User input is required and no user is available. A stored run pauses instead of failing."""


class UserPrompter(Protocol):
    """Prompts a user interactively. Its methods raise `EOFError` if the user's input is closed."""

    async def approve(self, tool: str, arguments: Arguments, edits_schema: Schema | None = None) -> bool | Arguments:
        """Return whether the user approves the call of `tool` with `arguments`, or the edits that it is approved with.

        `edits_schema` is passed only if some arguments are editable.
        """
        ...

    async def answer(self, prompt: str, returns: SchemaValidator | None) -> Json:
        """Return the user's answer to `prompt`: an object that matches `returns`, or `{text}` if that is None."""
        ...


class UserHandler:
    """Shows one prompt at a time through `prompter`, and suspends `timeouts` while it waits."""

    def __init__(
        self, prompter: UserPrompter | None, redactor: Redactor, timeouts: TimeoutManager, clock: Clock
    ) -> None:
        self._clock = clock
        self._prompter = prompter
        self._redactor = redactor
        self._timeouts = timeouts
        self._prompt_lock = asyncio.Lock()

    async def request_approval(self, effect: RequestApproval) -> bool | Arguments:
        """Return the user's decision or edits. Raises `InputRequiredError` if no user is available."""
        invocation = effect.invocation
        if not (effect.approval_required or needs_approval(invocation)):  # allowed since the run paused
            return True
        hint = "run it at a terminal"
        if not effect.approval_required:
            hint += f", or pass --allow {','.join(list_unapproved_capabilities(invocation))}"
        schema_argument = [effect.edits_schema] if effect.edits_schema else []
        decision = await self._run_prompt_until_deadline(
            effect,
            lambda prompter: prompter.approve(
                invocation.name, self._redactor.redact(invocation.arguments), *schema_argument
            ),
            f"`{invocation.name}` needs approval and nobody is there to give it; {hint}",
        )
        if not isinstance(decision, dict):
            return bool(decision)
        try:
            return self._redactor.redact(validate_edits(decision, effect.edits_schema)) or True
        except ValidationError as error:
            raise EngineError("permission", f"the user's edits are invalid: {error}") from None

    async def prompt_user(self, effect: PromptUser) -> Json:
        """Return the user's validated, redacted answer.

        Raises `InputRequiredError` if no user is available, and an `output` error for an invalid answer.
        """
        answer = await self._run_prompt_until_deadline(
            effect,
            lambda prompter: prompter.answer(effect.prompt, effect.returns),
            "`ask_person` requires user input, but no user is available; run it at a terminal",
        )
        try:
            return self._redactor.redact((effect.returns or TEXT_OUTPUT_VALIDATOR).validate_and_prune(answer))
        except ValidationError as error:
            raise EngineError("output", f"the user's answer does not match `returns`: {error}") from None

    async def _run_prompt_until_deadline[T](
        self,
        effect: PromptUser | RequestApproval,
        prompt: Callable[[UserPrompter], Awaitable[T]],
        unavailable_message: str,
    ) -> T:
        if effect.deadline is None:
            return await self._run_prompt(prompt, unavailable_message)
        if (remaining_seconds := effect.deadline - self._clock.get_time()) > 0:
            with suppress(TimeoutError):
                async with asyncio.timeout(remaining_seconds if self._prompter else None):
                    reply = await self._run_prompt(prompt, unavailable_message)
                if self._clock.get_time() < effect.deadline:  # the event loop's timer ignores a clock jump
                    return reply
        raise create_deadline_error(effect)

    async def _run_prompt[T](self, prompt: Callable[[UserPrompter], Awaitable[T]], unavailable_message: str) -> T:
        if self._prompter:
            with self._timeouts.suspend_timeouts(), suppress(EOFError):
                async with self._prompt_lock:
                    return await prompt(self._prompter)
        raise InputRequiredError("permission", unavailable_message)
