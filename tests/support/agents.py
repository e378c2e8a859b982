"""Running one agent against a fake model, under any of the three tool protocols."""

import json
from typing import NamedTuple

import engine
from engine.runtime.agent.compaction import format_transcript
from support.machines import FakeModel, write_test_file

PROTOCOLS = ("native", "json", "text")


class CallReply:
    """A model reply that calls `tool` with `arguments`."""

    def __init__(self, tool, **arguments):
        self.tool = tool
        self.arguments = arguments


class AnswerReply(NamedTuple):
    """A model reply that gives `value` as the final answer."""

    value: object


def format_reply(reply, protocol, turn=0):
    """Format a `CallReply`, a list of them or an `AnswerReply` for `protocol`. Return any other `reply` unchanged."""
    if isinstance(reply, list) or (isinstance(reply, CallReply) and protocol == "native"):
        calls = enumerate(reply if isinstance(reply, list) else [reply])
        tool_calls = tuple(engine.ToolCall(f"c{turn}_{index}", call.tool, call.arguments) for index, call in calls)
        return engine.Message("assistant", tool_calls=tool_calls)
    if isinstance(reply, CallReply) and protocol == "json":
        return {"action": {"tool": reply.tool, "arguments": reply.arguments}}
    if isinstance(reply, CallReply):
        return f"Thought: next\nAction: {reply.tool}\nAction Input: {json.dumps(reply.arguments)}"
    if not isinstance(reply, AnswerReply):
        return reply
    text = reply.value if isinstance(reply.value, str) else json.dumps(reply.value)
    action = format_reply(CallReply("final_answer", answer=reply.value), "json")
    return {"native": text, "json": action, "text": f"Final Answer: {text}"}[protocol]


class AgentRun:
    """Runs one `ask` step, asserts that it consumed all `replies`, and holds its output or error and its events.

    `step` holds extra keys of the `ask`, `machine` extra keys of the machine, and `options` the run's options.
    """

    def __init__(self, protocol, *replies, machine=None, options=None, **step):
        self.model = FakeModel(*(format_reply(reply, protocol, turn) for turn, reply in enumerate(replies)))
        self.events = []
        self.output = None
        self.error = None
        step = {"id": "agent", "ask": "Go.", "tools": ["std/calculate"], "protocol": protocol} | step
        path = write_test_file(json.dumps({"machine": "case", "steps": [step], **(machine or {})}), "case.yml")
        loaded_machine = engine.load(path)
        try:
            self.output = loaded_machine.run(model=self.model, on_event=self.events.append, **(options or {})).output
        except engine.EngineError as error:
            self.error = error
        assert not self.model.replies, self.error

    def get_last_message_text(self, request_index=-1):
        return self.model.requests[request_index].messages[-1].text

    def format_request(self, request_index=-1):
        """Return everything that one request sent to the model, as text."""
        request = self.model.requests[request_index]
        parts = [request.system or "", repr(request.tools), repr(request.schema), format_transcript(request.messages)]
        return "\n".join(parts)

    def get_events(self, event_type):
        return [event for event in self.events if isinstance(event, event_type)]

    @property
    def calls(self):
        return [(event.tool, event.arguments) for event in self.get_events(engine.events.ToolCalled)]

    @property
    def warnings(self):
        return [event.message for event in self.get_events(engine.Notice)]
