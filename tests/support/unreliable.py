"""Generated machines whose non-idempotent calls succeed, fail, time out or lose their connection at random.

Each call is named by its step and its loop indexes, so a name that is executed twice is a repeated call.
"""

import asyncio
import contextvars
import itertools
import random

from hypothesis import strategies as st

import engine

TIMEOUT_SECONDS = 0.02
_CALL_REFERENCE = "support.unreliable:apply_effect"
_current_service = contextvars.ContextVar("service")


@st.composite
def generate_unreliable_machines(draw):
    """Nest calls, agents, loops and branches under `retry`, `timeout` and `on_error`."""
    names = (f"s{number}" for number in itertools.count())

    def draw_option(*options):
        return draw(st.sampled_from(options))

    def generate_body(depth, indexes):
        return [generate_step(depth, indexes) for _ in range(draw_option(2, 1))]

    def generate_verb(name, depth, indexes):
        call_name = name + "".join(f"-{{{{ {index} }}}}" for index in indexes)
        match draw_option(*(("do", "for_each", "parallel") if depth else ()), "call", "agent", "varying_call"):
            case "do":
                return {"do": generate_body(depth - 1, indexes)}
            case "for_each":
                body = generate_body(depth - 1, (*indexes, f"{name}_item"))
                return {"for_each": "range(2)", "as": f"{name}_item", "concurrency": draw_option(1, 2), "do": body}
            case "parallel":
                return {"parallel": [generate_step(depth - 1, indexes) for _ in range(2)]}
            case "agent":
                return {"ask": call_name, "tools": [_CALL_REFERENCE]}
            case "varying_call":
                fetch = {"id": f"{name}_fetch", "call": "support.unreliable:get_nonce", "idempotent": True}
                arguments = {"name": call_name, "nonce": f"{{{{ steps.{name}_fetch.result }}}}"}
                return {"do": [fetch, {"call": _CALL_REFERENCE, "with": arguments}]}
        return {"call": _CALL_REFERENCE, "with": {"name": call_name}, "approve": draw_option(False, False, True)}

    def generate_step(depth, indexes):
        name = next(names)
        options = {
            "retry": draw_option(2, 3, None),
            "timeout": draw_option(None, None, TIMEOUT_SECONDS),
            "on_error": draw_option(None, None, "continue"),
        }
        return {"id": name, **generate_verb(name, depth, indexes)} | {k: v for k, v in options.items() if v}

    return {"machine": "generated", "steps": generate_body(3, ())}


class UnreliableService:
    """The tool, the model and the user of one run. It lists in `repeated_names` each call that breaks the rule."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.repeated_names = []
        self._applied_names = set()  # of the calls that took effect, or may have
        _current_service.set(self)

    async def apply_effect(self, name):
        if name in self._applied_names:
            self.repeated_names.append(name)
        (outcome,) = self.random.choices(["success", "failure", "lost", "slow"], [12, 5, 1, 2])
        if outcome == "failure":
            raise OSError("rejected")
        self._applied_names.add(name)
        await asyncio.sleep(2 * TIMEOUT_SECONDS if outcome == "slow" else 0)
        if outcome == "lost":
            raise engine.OutcomeUnknownError("the connection was lost")
        return {"name": name}

    async def stream(self, request):
        """Call the tool in two turns and then answer, unless the request fails."""
        turn_count = sum(message.role == "tool" for message in request.messages)
        if self.random.random() < 0.25:
            yield engine.Error("unavailable")
        elif turn_count < 2:
            call = engine.ToolCall("id", "apply_effect", {"name": f"{request.messages[0].text}#{turn_count}"})
            yield engine.Done(engine.Message("assistant", tool_calls=(call,)))
        else:
            yield engine.Done(engine.Message("assistant", "finished"))

    def choose_reply(self, request):
        """Reply at random. Approving an in-doubt call permits one more execution."""
        verdict = self.random.choice(["approve", "answer", "deny"]) if request.kind == "doubt" else "approve"
        if (request.kind, verdict) == ("doubt", "approve"):
            self._applied_names.discard(request.arguments["name"])
        return engine.Reply(verdict, {"name": "supplied"} if verdict == "answer" else None, request.id)


async def apply_effect(name: str, nonce: int = 0):
    """Apply the effect `name` on the most recently created `UnreliableService`."""
    return await _current_service.get().apply_effect(name)


async def get_nonce() -> int:
    """Return a value that can differ between attempts."""
    return _current_service.get().random.randrange(2)
