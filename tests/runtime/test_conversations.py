"""Shared histories, their compaction, attachments and `ask_person`."""

import asyncio
import base64
from pathlib import Path
from unittest.mock import Mock

import pytest

import engine
from engine.ledger import sessions
from engine.runtime.agent import prompts
from engine.runtime.agent.compaction import compact_history, count_characters, format_transcript
from engine.runtime.model import Message
from support.agents import PROTOCOLS, AgentRun, AnswerReply, CallReply, format_reply
from support.commands import run_cli
from support.machines import FakeModel, load_test_machine, run_test_machine, write_test_file

PROMPT_TOO_LONG = engine.Error("the prompt is too long", too_long=True)
PNG = b"\x89PNG\r\n\x1a\n" + bytes(20)


def get_message_texts(request):
    return [message.text for message in request.messages]


def test_conversation_shares_history_and_latest_system_prompt():
    steps = """
        steps:
          - {ask: a, conversation: main, system: First.}
          - {ask: aside}
          - {ask: other, conversation: other}
          - {ask: b, conversation: main}
          - {ask: c, conversation: main, system: Second.}
    """
    run_test_machine(steps, model=(model := FakeModel("A", "-", "-", "B", "C")))
    assert [(request.system, get_message_texts(request)) for request in model.requests] == [
        ("First.", ["a"]),
        (None, ["aside"]),
        (None, ["other"]),
        ("First.", ["a", "A", "b"]),
        ("Second.", ["a", "A", "b", "B", "c"]),
    ]


def test_failed_ask_adds_no_messages():
    steps = "steps: [{ask: a, conversation: main, on_error: continue}, {ask: b, conversation: main}]"
    run_test_machine(steps, model=(model := FakeModel(engine.Error("down"), "B")))
    assert get_message_texts(model.requests[1]) == ["b"]


@pytest.mark.parametrize("second", PROTOCOLS)
@pytest.mark.parametrize("first", PROTOCOLS)
def test_tool_calls_are_converted_to_next_protocol(first, second):
    step = "{ask: Go., conversation: main, tools: [std/calculate], protocol: %s}"
    call = format_reply(CallReply("calculate", expression="6 * 7"), first)
    model = FakeModel(call, format_reply(AnswerReply("A"), first), format_reply(AnswerReply("B"), second))
    assert run_test_machine(f"steps: [{step % first}, {step % second}]", model=model) == {"text": "B"}
    _, call_message, result, *_ = model.requests[2].messages
    assert (bool(call_message.tool_calls), result.role == "tool") == (second == "native",) * 2
    assert "6 * 7" in repr(call_message) and "42" in result.text


def test_called_machine_continues_conversation():
    write_test_file("steps: [{ask: b, conversation: main}]", "expert.yaml")
    run_test_machine("steps: [{ask: a, conversation: main}, call: ./expert.yaml]", model=(model := FakeModel("A", "B")))
    assert get_message_texts(model.requests[1]) == ["a", "A", "b"]


def test_tool_cannot_acquire_conversation_of_calling_agent():
    write_test_file("steps: [{ask: b, conversation: main}]", "expert.yaml")
    with pytest.raises(engine.InvalidMachine, match="list it under `handoffs`"):
        AgentRun("native", tools=["./expert.yaml"], conversation="main")


def test_session_stores_only_completed_runs():
    steps = """
        inputs: {say: string}
        steps: [{ask: "{{ input.say }}", conversation: main}, {if: input.say == 'bad', fail: Stop.}]
    """
    model = FakeModel("A", "Bad", "Other", "B")
    run_test_machine(steps, {"say": "a"}, model=model, session="one")
    with pytest.raises(engine.EngineError, match="Stop"):
        run_test_machine(steps, {"say": "bad"}, model=model, session="one")
    run_test_machine(steps, {"say": "other"}, model=model, session="two")
    run_test_machine(steps, {"say": "b"}, model=model, session="one")
    assert [get_message_texts(request) for request in model.requests[2:]] == [["other"], ["a", "A", "b"]]


def make_read_calls(count, length):
    for number in range(count):
        write_test_file(f"{number}" * length, f"{number}.txt")
    return [CallReply("read_file", path=f"{number}.txt") for number in range(count)]


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_compaction_truncates_old_results_first(protocol):
    settings = {"tools": ["std/read_file"], "model": {"context_limit": 4000}}
    agent = AgentRun(protocol, *make_read_calls(3, 4500), AnswerReply("Done."), **settings)
    assert "0" * 4500 in agent.format_request(2)
    assert ["0" * 1000 in agent.format_request(), "2" * 4500 in agent.format_request()] == [False, True]
    assert agent.warnings == ["the history was shortened to fit the model's context"]


class LimitedContextModel(FakeModel):
    """Rejects a history longer than `max_length`, and answers a summarization request with `summary`."""

    def __init__(self, max_length, *replies, summary="The summary."):
        super().__init__(*replies)
        self.max_length = max_length
        self.summary = summary
        self.transcripts = []

    async def stream(self, request):
        if count_characters(request.messages) > self.max_length:
            yield PROMPT_TOO_LONG
        elif request.system == prompts.SUMMARISE:
            self.transcripts.append(request.messages[0].text)
            yield engine.Done(engine.Message("assistant", self.summary))
        else:
            async for event in super().stream(request):
                yield event


def run_long_task(limit=None, **settings):
    turns = ([CallReply("calculate", expression=f"{turn} + {n}{' + 0' * 40}") for n in range(2)] for turn in range(30))
    model = LimitedContextModel(
        4000, *(format_reply(calls, "native", turn) for turn, calls in enumerate(turns)), "Done.", **settings
    )
    model_key = f", model: {{context_limit: {limit}}}" if limit else ""
    return model, run_test_machine(
        f"steps: [{{ask: The task., tools: [std/calculate], max_turns: 50{model_key}}}]", model=model
    )


@pytest.mark.parametrize("limit", [1200, None], ids=["near the limit", "after rejection"])
def test_summarization_keeps_calls_with_their_results(limit):
    model, output = run_long_task(limit)
    assert output == {"text": "Done."}
    assert "calculate" in model.transcripts[0] and "The summary." in model.transcripts[1]
    for request in model.requests:
        assert "The task." in get_message_texts(request)
        call_ids = [call.id for message in request.messages for call in message.tool_calls]
        assert call_ids == [message.call_id for message in request.messages if message.role == "tool"]


def test_session_continues_from_compacted_history():
    model = LimitedContextModel(4000, *["x" * 900] * 6)
    for _ in range(6):
        run_test_machine("steps: [{ask: More., conversation: main}]", model=model, session="one")
    assert (len(model.transcripts), "The summary." in get_message_texts(model.requests[-1])[0]) == (1, True)
    run_test_machine(
        "steps: [{ask: Last., conversation: main}]", model=(next_model := FakeModel("Bye.")), session="one"
    )
    assert get_message_texts(next_model.requests[0]) == [*get_message_texts(model.requests[-1]), "x" * 900, "Last."]


def test_empty_summary_raises_error():
    with pytest.raises(engine.EngineError, match="no summary"):
        run_long_task(summary="")


def test_prompt_that_cannot_be_compacted_raises_model_error():
    agent = AgentRun("native", PROMPT_TOO_LONG)
    assert (agent.error.kind, agent.error.message, agent.warnings) == ("model", PROMPT_TOO_LONG.message, [])


def test_attachments_are_sent_with_prompt():
    Path("a.png").write_bytes(PNG)
    agent = AgentRun("native", AnswerReply("A dot."), attach=["a.png"])
    (attachment,) = agent.model.requests[0].messages[0].attachments
    assert (attachment.media_type, base64.b64decode(attachment.data)) == ("image/png", PNG)


@pytest.mark.parametrize(("path", "kind"), [("../a.png", "permission"), ("none.png", "tool"), ("case.yml", "tool")])
def test_invalid_attachment_fails_before_model_call(path, kind):
    agent = AgentRun("native", attach=path)
    assert (agent.error.kind, agent.model.requests) == (kind, [])


class FakeAgePrompter:
    def __init__(self, *ages):
        self.ages = list(ages)
        self.prompts = []

    async def answer(self, prompt, returns):
        self.prompts.append(prompt)
        return {"age": self.ages.pop(0)}


AGE_MACHINE = (
    "steps: [{ask_person: Your age., returns: {age: integer}, ensure: [{that: output.age > 0, else: too young}]}]"
)


def test_ensure_failure_is_included_in_next_user_prompt():
    assert run_test_machine(AGE_MACHINE, person=(user := FakeAgePrompter(0, 30))) == {"age": 30}
    assert ["too young" in prompt for prompt in user.prompts] == [False, True]


def test_third_invalid_user_answer_raises_output_error():
    with pytest.raises(engine.EngineError, match="output error: too young"):
        run_test_machine(AGE_MACHINE, person=FakeAgePrompter(0, 0, 0))


@pytest.mark.parametrize("other_limit", [100_000, 4000], ids=["other run appends", "other run compacts"])
@pytest.mark.parametrize("prompt_length", [10, 1500], ids=["tail retained", "history summarized"])
def test_compaction_retains_turns_of_concurrent_runs(other_limit, prompt_length):
    machine = load_test_machine("""
        inputs: {say: string, pause: {type: boolean, default: false}}
        steps: [{ask: "{{ input.say }}", conversation: main}, {if: input.pause, ask_person: Continue?}]
    """)
    for _ in range(5):
        machine.run({"say": "More."}, model=FakeModel("x" * 900), session="one")
    prompt = "p" * prompt_length
    paused = machine.run({"say": prompt, "pause": True}, model=LimitedContextModel(4000, "Late."), session="one")
    machine.run({"say": "Other."}, model=LimitedContextModel(other_limit, "Early."), session="one")
    engine.resume(paused.run_id, paused.requests[0].answer("yes"), model=FakeModel())
    machine.run({"say": "Next."}, model=(model := FakeModel("Bye.")), session="one")
    texts = get_message_texts(model.requests[0])
    assert [text for text in texts if text in ("Other.", "Early.", prompt, "Late.")] == [
        prompt,
        "Late.",
        "Other.",
        "Early.",
    ]
    assert texts.count("x" * 900) < 5 and any("The summary." in text for text in texts)


def test_turn_decodes_only_the_previous_turn_and_omits_deleted_turns(monkeypatch):
    machine = load_test_machine("inputs: {say: string}\nsteps: [{ask: '{{ input.say }}', conversation: main}]")
    monkeypatch.setattr(sessions, "_decode_messages", decode := Mock(wraps=sessions._decode_messages))
    model = FakeModel(*["Reply."] * 21)
    for index in range(20):
        machine.run({"say": str(index)}, model=model, session="one", run_id=f"run{index}")
    assert (decode.call_count, len(model.requests[-1].messages)) == (19, 39)
    assert run_cli("delete", *(f"run{index}" for index in range(1, 20))).code == 0
    machine.run({"say": "last"}, model=model, session="one", run_id="run19")
    assert get_message_texts(model.requests[-1]) == ["0", "Reply.", "last"]


@pytest.mark.parametrize("turn_count", [12, 60])
def test_compaction_omits_no_turn_from_a_long_transcript(turn_count):
    history = [
        Message(role, f"<{role} {turn}>" + "x" * 200) for turn in range(turn_count) for role in ("user", "assistant")
    ]
    task = Message("user", "The task.")
    transcripts = []

    async def summarize(transcript):
        transcripts.append(transcript)
        return "The summary."

    compacted = asyncio.run(compact_history([*history, task], task, 2500, 2500, summarize))
    seen_text = "".join(transcripts) + format_transcript(compacted)
    assert [seen_text.count(message.text) for message in history] == [1] * len(history)
    assert max(map(len, transcripts)) <= 2500 and count_characters(compacted) <= 2500 * 1.25
    assert all("The summary." in transcript for transcript in transcripts[1:])
