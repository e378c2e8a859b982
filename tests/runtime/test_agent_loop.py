"""Behaviour of the agent loop that is the same under every tool protocol."""

import json
from pathlib import Path

import pytest

import engine
from engine.runtime.agent import prompts
from engine.runtime.agent.toolset import MAX_CONCURRENT_CALLS, MAX_OBSERVATION_LENGTH
from support.agents import PROTOCOLS, AgentRun, AnswerReply, CallReply
from support.machines import FakeModel, run_test_machine, write_test_file
from support.run_cases import FakeUser

CALCULATE_CALL = CallReply("calculate", expression="6 * 7")
FINAL_ANSWER = AnswerReply("Done.")


@pytest.fixture(params=PROTOCOLS)
def protocol(request):
    return request.param


def make_distinct_calls(count):
    return [CallReply("calculate", expression=f"{number} + 1") for number in range(count)]


def test_tool_result_is_sent_to_model_before_answer(protocol):
    agent = AgentRun(protocol, CALCULATE_CALL, AnswerReply({"n": 42}), system="Be exact.", returns={"n": "integer"})
    assert (agent.output, agent.warnings) == ({"n": 42}, [])
    assert agent.model.requests[0].system.startswith("Be exact.")
    assert "expression" in agent.format_request(0)
    assert "42" in agent.get_last_message_text() and "result" not in agent.get_last_message_text()


def test_events_are_emitted_in_order(protocol):
    names = [type(event).__name__ for event in AgentRun(protocol, CALCULATE_CALL, FINAL_ANSWER).events]
    turn = ["ModelCalled", "TextDelta", "ModelAnswered"]
    assert names == [
        "RunStarted", "StepStarted", *turn, "ToolCalled", "Observation", *turn, "StepFinished", "RunFinished"
    ]  # fmt: skip


@pytest.mark.parametrize(
    ("call", "expected_text"),
    [
        (CallReply("open_file"), "the tools are `calculate`, `read_file`, `write_file`"),
        (CallReply("calculate"), "expression"),
        (CallReply("calculate", expression=7), "string"),
        (CallReply("calculate", expression="1", precise=True), "precise"),
        (CallReply("calculate", expression="1 / 0"), "zero"),
        (CallReply("read_file", path="../outside.md"), "workspace"),
        (CallReply("write_file", path="a.md", content=""), "write"),
    ],
    ids=["unknown", "missing", "mistyped", "extra", "failing", "outside", "denied"],
)
def test_call_error_is_returned_to_model(protocol, call, expected_text):
    tools = ["std/calculate", "std/read_file", "std/write_file"]
    agent = AgentRun(protocol, call, FINAL_ANSWER, tools=tools, machine={"permissions": {"write": ["out/**"]}})
    assert agent.output == {"text": "Done."}
    assert "Error" in agent.get_last_message_text() and expected_text in agent.get_last_message_text()
    assert len(agent.calls) == len(agent.get_events(engine.events.Observation)) == 1


def test_failed_command_output_is_returned_to_model(protocol):
    call = CallReply("shell", command="echo partly; exit 3")
    agent = AgentRun(protocol, call, FINAL_ANSWER, tools=["std/shell"], options={"allow": ["shell"]})
    assert '"partly\\n"' in agent.get_last_message_text()


def test_approval_applies_to_one_call(protocol):
    user = FakeUser(True, False)
    calls = [CallReply("save", path=path, content="x") for path in ("a.md", "b.md")]
    tools = {"save": {"call": "std/write_file", "approve": True}}
    agent = AgentRun(protocol, *calls, FINAL_ANSWER, tools=tools, options={"person": user, "allow": ["write"]})
    assert [(tool, arguments["path"]) for tool, arguments in user.requests] == [("save", "a.md"), ("save", "b.md")]
    assert (Path("a.md").exists(), Path("b.md").exists(), "denied" in agent.get_last_message_text()) == (
        True,
        False,
        True,
    )


def test_fixed_arguments_are_hidden_and_cannot_be_overridden(protocol):
    calls = CallReply("save", path="other.md", content="bad"), CallReply("save", content="good")
    tools = {"save": {"call": "std/write_file", "with": {"path": "report.md"}}}
    agent = AgentRun(protocol, *calls, FINAL_ANSWER, tools=tools, options={"allow": ["write"]})
    assert "report.md" not in agent.format_request(0) + agent.format_request(1)
    assert "`path` cannot be given" in agent.get_last_message_text(1)
    assert (Path("report.md").read_text(), Path("other.md").exists()) == ("good", False)


def test_secret_is_not_sent_to_model(protocol, monkeypatch):
    monkeypatch.setenv("TOKEN", "swordfish-123")
    write_test_file("def echo(key: str) -> str:\n    return f'the key is {key}'", "echoing.py")
    tools = {"echo": {"call": "./echoing.py:echo", "with": {"key": "{{ secrets.TOKEN }}"}}}
    agent = AgentRun(protocol, CallReply("echo"), FINAL_ANSWER, tools=tools, machine={"secrets": ["TOKEN"]})
    assert "the key is" in agent.get_last_message_text()
    assert "swordfish" not in agent.format_request() + repr(agent.events)


def test_machine_can_be_called_as_tool(protocol):
    write_test_file(
        "description: Doubles.\ninputs: {n: integer}\nsteps: [compute: {twice: '{{ input.n * 2 }}'}]", "double.yaml"
    )
    agent = AgentRun(protocol, CallReply("double", n=21), FINAL_ANSWER, tools=["./double.yaml"])
    assert "Doubles." in agent.format_request(0)
    assert '"twice": 42' in agent.get_last_message_text()


def test_long_result_is_truncated_to_head_and_tail(protocol):
    write_test_file(f"HEAD{'x' * 50_000}TAIL", "long.txt")
    agent = AgentRun(protocol, CallReply("read_file", path="long.txt"), FINAL_ANSWER, tools=["std/read_file"])
    text = agent.get_last_message_text()
    assert all(part in text for part in ("HEAD", "characters left out", "TAIL"))
    assert MAX_OBSERVATION_LENGTH - 200 < len(text) < MAX_OBSERVATION_LENGTH + 200
    assert len(agent.get_events(engine.events.Observation)[0].output["content"]) == 50_008


@pytest.mark.parametrize(
    ("calls", "limit", "reason"), [(make_distinct_calls(2), 2, "max_turns"), ([CALCULATE_CALL] * 3, 9, "same call")]
)
def test_turn_or_repeat_limit_forces_final_turn_without_tools(protocol, calls, limit, reason):
    agent = AgentRun(protocol, *calls, FINAL_ANSWER, max_turns=limit)
    last_request = agent.model.requests[-1]
    assert (agent.output, agent.get_last_message_text()) == ({"text": "Done."}, prompts.LAST_TURN)
    assert not last_request.tools and "calculate" not in repr(last_request.schema)
    assert [reason in warning for warning in agent.warnings] == [True]


def test_max_turns_defaults_to_twenty(protocol):
    assert AgentRun(protocol, *make_distinct_calls(19), FINAL_ANSWER).warnings == []
    assert "max_turns=20" in AgentRun(protocol, *make_distinct_calls(20), FINAL_ANSWER).warnings[0]


@pytest.mark.parametrize("last_reply", [CALCULATE_CALL, ""], ids=["call", "empty"])
def test_missing_answer_in_final_turn_raises_limit_error(protocol, last_reply):
    agent = AgentRun(protocol, CALCULATE_CALL, last_reply, max_turns=1)
    assert (agent.error.kind, agent.error.step, len(agent.calls)) == ("limit", "agent", 1)


def test_repeat_limit_counts_only_consecutive_identical_results(protocol):
    assert (
        AgentRun(
            protocol,
            CALCULATE_CALL,
            CALCULATE_CALL,
            *make_distinct_calls(1),
            CALCULATE_CALL,
            CALCULATE_CALL,
            FINAL_ANSWER,
        ).warnings
        == []
    )
    write_test_file(
        "from itertools import count\n\nN = count()\n\ndef poll() -> int:\n    return next(N)", "polling.py"
    )
    assert AgentRun(protocol, *[CallReply("poll")] * 5, FINAL_ANSWER, tools=["./polling.py:poll"]).warnings == []


def test_validation_failures_are_included_in_repair_prompt(protocol):
    step_keys = {"returns": {"n": "integer"}, "ensure": [{"that": "output.n > 9", "else": "too small"}]}
    agent = AgentRun(
        protocol, AnswerReply({"n": "x"}), AnswerReply({"n": 1}), CALCULATE_CALL, AnswerReply({"n": 42}), **step_keys
    )
    assert agent.output == {"n": 42}
    assert "integer" in agent.get_last_message_text(1) and "too small" in agent.get_last_message_text(2)
    assert "expression" in agent.format_request(2)  # tools are offered again after an `ensure` failure


def test_third_invalid_answer_raises_model_error(protocol):
    agent = AgentRun(protocol, *[AnswerReply({"n": "x"})] * 3, returns={"n": "integer"})
    assert (agent.error.kind, "3 attempts" in agent.error.message) == ("model", True)


def test_too_deeply_nested_values_are_rejected(protocol):
    nested_value = json.loads("[" * 300 + "]" * 300)
    replies = CallReply("calculate", expression=nested_value), AnswerReply({"n": nested_value}), AnswerReply({"n": 1})
    assert AgentRun(protocol, *replies, returns={"n": "integer"}).output == {"n": 1}


def test_empty_answer_is_rejected(protocol):
    agent = AgentRun(protocol, AnswerReply(""), FINAL_ANSWER)
    assert (agent.output, "empty" in agent.get_last_message_text()) == ({"text": "Done."}, True)


def test_run_budget_error_is_not_returned_to_model(protocol):
    write_test_file("steps: [ask: Hi.]", "helper.yaml")
    options = {"budget": {"model_calls": 1}}
    agent = AgentRun(protocol, CallReply("helper"), tools=["./helper.yaml"], options=options)
    assert agent.error.kind == "budget"


def test_model_error_fails_step(protocol):
    agent = AgentRun(protocol, CALCULATE_CALL, engine.Error("overloaded"))
    assert (agent.error.kind, agent.error.message) == ("model", "overloaded")


def test_each_call_gets_one_result_in_call_order():
    calls = [
        CallReply("write_file", path="a.md", content="new"),
        CallReply("nothing"),
        CallReply("read_file", path="a.md"),
    ]
    agent = AgentRun(
        "native", calls, FINAL_ANSWER, tools=["std/write_file", "std/read_file"], options={"allow": ["write"]}
    )
    results = agent.model.requests[1].messages[2:]
    assert [(result.call_id, result.failed) for result in results] == [("c0_0", False), ("c0_1", True), ("c0_2", False)]
    assert "new" in results[2].text


def get_max_concurrency(agent):
    running = max_running = 0
    for event in agent.get_events(engine.events.ToolCalled | engine.events.Observation):
        running += 1 if isinstance(event, engine.events.ToolCalled) else -1
        max_running = max(max_running, running)
    return max_running


def test_only_read_only_calls_run_concurrently():
    write_test_file("import asyncio\n\nasync def act() -> None:\n    await asyncio.sleep(0.001)", "acting.py")
    tools = ["std/sleep", "./acting.py:act"]
    sleep_call = CallReply("sleep", seconds=0.001)
    assert get_max_concurrency(AgentRun("native", [sleep_call] * 3, FINAL_ANSWER, tools=tools)) == 3
    assert get_max_concurrency(AgentRun("native", [sleep_call] * 50, FINAL_ANSWER, tools=tools)) == MAX_CONCURRENT_CALLS
    assert (
        get_max_concurrency(
            AgentRun("native", [sleep_call, CallReply("act"), CallReply("act"), sleep_call], FINAL_ANSWER, tools=tools)
        )
        == 1
    )


def test_call_without_offered_tools_gets_error_result_and_repair_prompt():
    model = FakeModel(engine.Message("assistant", tool_calls=(engine.ToolCall("a", "glob", {}),)), "Hello.")
    assert run_test_machine("steps: [ask: Hi.]", model=model) == {"text": "Hello."}
    assert [message.role for message in model.requests[1].messages] == ["user", "assistant", "tool", "user"]


def test_timeout_cancels_tool_and_fails_step(protocol):
    agent = AgentRun(protocol, CallReply("sleep", seconds=60), tools=["std/sleep"], timeout="200ms")
    assert agent.error.kind == "timeout"


def test_listener_exception_does_not_fail_run():
    output = run_test_machine("steps: [ask: Hi.]", model=FakeModel("Hello."), on_event=lambda _: 1 / 0)
    assert output == {"text": "Hello."}


def test_deltas_of_rejected_answer_are_voided():
    events = []
    run_test_machine(
        "steps: [{ask: hi, returns: {n: integer}}]", model=FakeModel("no", {"n": 1}), on_event=events.append
    )
    rejected, notice, accepted = (event for event in events if isinstance(event, engine.TextDelta | engine.Notice))
    assert (notice.restart, notice.address) == (True, rejected.address)
    assert accepted.address != rejected.address
