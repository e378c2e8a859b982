"""Paused and cancelled turns in a session, and messages to a running agent."""

import pytest

import engine
from engine.execution.options import get_data_directory
from engine.ledger.store import RunStore
from engine.runtime.agent import prompts
from support.agents import CallReply, format_reply
from support.commands import run_cli
from support.machines import FakeModel, load_test_machine, write_test_file

MACHINE = """
    inputs: {say: string}
    steps:
      - id: agent
        ask: "{{ input.say }}"
        conversation: main
        tools: {add: std/calculate, refund: {call: ./tools.py:refund, approve: true}}
        %s
"""
ADD = format_reply(CallReply("add", expression="1 + 1"), "native")
REFUND = format_reply([CallReply("add", expression="1 + 1"), CallReply("refund")], "native")


@pytest.fixture(autouse=True)
def write_refund_tool():
    write_test_file("def refund() -> int:\n    return 4\n", "tools.py")


def read_history(machine):
    """Return the texts that a new turn of the session sees. That turn fails, so it is not saved."""
    with pytest.raises(engine.EngineError, match="down"):
        machine.run({"say": "probe"}, model=(model := FakeModel(engine.Error("down"))), session="s")
    return [message.text for message in model.requests[0].messages[:-1] if message.text]


def start_refund(machine):
    return machine.run({"say": "Refund."}, model=FakeModel(REFUND), session="s")


class CallbackModel(FakeModel):
    """Awaits `callback` before its reply number `index`."""

    def __init__(self, index, callback, *replies):
        super().__init__(*replies)
        self.index = index
        self.callback = callback

    async def stream(self, request):
        if len(self.requests) == self.index:
            await self.callback()
        async for event in super().stream(request):
            yield event


def test_next_turn_sees_paused_turn_which_completes_in_position():
    machine = load_test_machine(MACHINE % "")
    paused = start_refund(machine)
    machine.run({"say": "Status?"}, model=FakeModel("Pending."), session="s")
    pending_turn = ["Refund.", "2", prompts.PAUSED_RESULT, prompts.PAUSED_TURN]
    assert read_history(machine) == [*pending_turn, "Status?", "Pending."]
    assert engine.resume(paused.run_id, model=FakeModel()).requests
    engine.resume(paused.run_id, paused.requests[0].approve(), model=FakeModel("Refunded."))
    assert read_history(machine) == ["Refund.", "2", "4", "Refunded.", "Status?", "Pending."]


def test_repeated_pauses_store_each_message_once():
    machine = load_test_machine("""
        steps:
          - for_each: range(10)
            do: [{ask: "Question {{ item }}.", conversation: main}, ask_person: Continue?]
    """)
    model = FakeModel(*["Answer."] * 10)
    result = machine.run(model=model, session="s")
    while result.requests:
        result = engine.resume(result.run_id, result.requests[0].answer("yes"), model=model)
    expected = [text for index in range(10) for text in (f"Question {index}.", "Answer.")]
    assert read_history(load_test_machine(MACHINE % "")) == expected
    rows = RunStore.open_cached(get_data_directory({})).execute_query("SELECT messages FROM turns")
    assert sum(data.count(b"Answer.") for (data,) in rows) == 10


def test_concurrent_turns_are_in_order_of_start():
    machine = load_test_machine(MACHINE % "")
    model = CallbackModel(0, lambda: machine.arun({"say": "b"}, model=FakeModel("B"), session="s"), "A")
    machine.run({"say": "a"}, model=model, session="s")
    assert read_history(machine) == ["a", "A", "b", "B"]


def test_cancelled_paused_turn_is_marked_stopped():
    machine = load_test_machine(MACHINE % "")
    engine.cancel_run(start_refund(machine).run_id)
    assert read_history(machine) == ["Refund.", "2", prompts.STOPPED_RESULT, prompts.STOPPED_TURN]


def test_turn_that_fails_after_pause_is_marked_stopped():
    machine = load_test_machine(MACHINE % "")
    paused = start_refund(machine)
    with pytest.raises(engine.EngineError, match="down"):
        engine.resume(paused.run_id, paused.requests[0].approve(), model=FakeModel(engine.Error("down")))
    assert read_history(machine) == ["Refund.", "2", "4", prompts.STOPPED_TURN]


def test_handled_failure_after_pause_removes_turn():
    machine = load_test_machine(MACHINE % "on_error: {fail: down, if: input.say == 'probe'}")
    paused = start_refund(machine)
    engine.resume(paused.run_id, paused.requests[0].approve(), model=FakeModel(engine.Error("down")))
    assert read_history(machine) == []


@pytest.mark.parametrize(
    ("key", "expected"), [("", []), ("keep_cancelled: true", ["Add.", "2", prompts.STOPPED_TURN])], ids=["off", "on"]
)
def test_keep_cancelled_saves_running_turn(key, expected):
    machine = load_test_machine(MACHINE % key)
    model = CallbackModel(1, lambda: engine.acancel_run("first"), ADD, "Unused.")
    with pytest.raises(engine.EngineError, match="cancelled"):
        machine.run({"say": "Add."}, model=model, session="s", run_id="first")
    assert read_history(machine) == expected


def test_next_turn_goes_to_agent_that_is_paused():
    machine = load_test_machine("""
        steps:
          - {id: triage, ask: Hello., conversation: main, handoffs: [billing]}
          - {id: billing, ask: Hello., system: Billing., tools: {refund: {call: ./tools.py:refund, approve: true}}}
    """)
    transfer = format_reply(CallReply("transfer_to_billing"), "native")
    assert machine.run(model=FakeModel(transfer, REFUND), session="s").requests
    machine.run(model=(model := FakeModel("Pending.")), session="s")
    assert model.requests[0].system == "Billing."


async def send_messages():
    await engine.asend_signal("first", "steer", "Use euros.")
    await engine.asend_signal("first", "steer", {"text": "And hurry."})


@pytest.mark.parametrize("first_reply", [ADD, "Superseded."], ids=["during a call", "during the answer"])
def test_inbox_messages_precede_next_request(first_reply):
    machine = load_test_machine(MACHINE % "inbox: steer")
    model = CallbackModel(0, send_messages, first_reply, "Done.")
    assert machine.run({"say": "Add."}, model=model, session="s", run_id="first").output == {"text": "Done."}
    assert [message.text for message in model.requests[1].messages[-2:]] == ["Use euros.", "And hurry."]
    assert read_history(machine)[-3:] == ["Use euros.", "And hurry.", "Done."]
    assert run_cli("replay", "first").json == {"text": "Done."}
    assert run_cli("show", "first").out.count("signal steer received") == 2


def test_retry_keeps_received_messages():
    machine = load_test_machine("steps: [{ask: Hello., inbox: steer, retry: 2}]")
    model = CallbackModel(0, send_messages, "Superseded.", engine.Error("down"), "Done.")
    machine.run(model=model, run_id="first")
    assert model.requests[2].messages == model.requests[1].messages


def test_message_stays_buffered_after_last_turn():
    machine = load_test_machine("steps: [{ask: Hello., inbox: steer, max_turns: 1}, wait: {signal: steer}]")
    assert machine.run(model=CallbackModel(0, send_messages, "Done."), run_id="first").output == "Use euros."


def test_fuzzing_accepts_inbox():
    load_test_machine("steps: [{id: agent, ask: Hello., inbox: steer}]")
    assert run_cli("test", "case.yaml", "--fuzz").code == 0
