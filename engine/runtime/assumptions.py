"""Assumed results: values that replace a run's tool calls and questions, and are recorded like real results."""

from collections.abc import Mapping
from typing import Any

from engine.language.errors import EngineError
from engine.language.validation import SchemaValidator, ValidationError
from engine.language.values import Json
from engine.runtime.effects import (
    AuthorizeCall,
    CallTool,
    Effect,
    EffectHandler,
    EffectLocation,
    HandlerWrapper,
    PromptUser,
    RequestApproval,
    ToolInvocation,
)
from engine.runtime.redaction.redactor import Redactor
from engine.runtime.tool import Tool


def get_call_names(location: EffectLocation, invocation: ToolInvocation) -> list[str]:
    """Return the names by which `assuming` can refer to `invocation`, most specific first."""
    step = None if invocation.inside_ask else location.step
    return list(dict.fromkeys(filter(None, (step, location.step_prefix + invocation.name, invocation.name))))


class AssumingHandler(HandlerWrapper):
    """Answers the tool calls and questions that `results` names. They need no approval, as nothing is executed."""

    def __init__(self, inner: EffectHandler, results: Mapping[str, Json], redactor: Redactor) -> None:
        super().__init__(inner)
        self._results = redactor.redact(dict(results))

    async def handle_effect(self, effect: Effect[Any]) -> Any:
        match effect:
            case PromptUser() if effect.location.step in self._results:
                return self._get_result(str(effect.location.step), effect.returns)
            case AuthorizeCall() if self._find_name(effect):
                await self.inner.handle_effect(effect)  # a call that the permissions reject still fails
                return False
            case RequestApproval() if self._find_name(effect):
                return True
            case CallTool() if name := self._find_name(effect):
                return self._get_result(name, effect.invocation.callee.outputs)
        return await self.inner.handle_effect(effect)

    def _find_name(self, effect: AuthorizeCall | RequestApproval | CallTool) -> str | None:
        if not isinstance(effect.invocation.callee, Tool) or effect.invocation.is_validation:
            return None
        names = get_call_names(effect.location, effect.invocation)
        return next((name for name in names if name in self._results), None)

    def _get_result(self, name: str, validator: SchemaValidator | None) -> Json:
        try:
            return validator.validate(self._results[name]) if validator else self._results[name]
        except ValidationError as error:
            raise EngineError("tool", f"the assumed result of `{name}` is invalid: {error}") from None
