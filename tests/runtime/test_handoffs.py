"""Hand-offs between agents that share a conversation."""

from pathlib import Path

import pytest

import engine
from support.agents import PROTOCOLS, AnswerReply, CallReply, format_reply
from support.commands import run_cli
from support.machines import FakeModel, load_test_machine, write_test_file

SUPPORT = """
    inputs: {message: string, plan: {type: string, default: paid}}
    steps:
      - id: triage
        ask: "{{ input.message }}"
        system: Triage.
        conversation: main
        handoffs: [billing, technical]
        %s
      - id: billing
        description: Charges.
        ask: "{{ input.message }}"
        system: Billing.
        tools: [{call: ./tools.py:refund%s}]
        handoffs: [triage]
      - id: technical
        if: input.plan == 'paid'
        ask: Ask for the version.
        system: Technical.
"""
TOOLS = """
    def refund() -> str:
        with open("refunds.txt", "a") as file:
            file.write("x")
        return "refunded"
"""


def load_support_machine(triage_key="", refund_keys="", suffix=""):
    write_test_file(TOOLS, "tools.py")
    return load_test_machine(SUPPORT % (triage_key, refund_keys) + suffix)


def build_model(*replies, protocol="native"):
    return FakeModel(*(format_reply(reply, protocol, turn) for turn, reply in enumerate(replies)))


def transfer_to(name):
    return CallReply(f"transfer_to_{name}")


def list_systems(model):
    return [request.system for request in model.requests]


def test_target_answers_and_keeps_next_turn():
    machine = load_support_machine()
    model = build_model(transfer_to("billing"), "A", "B", transfer_to("triage"), "C", "D")
    outputs = [machine.run({"message": text}, model=model, session="s").output["text"] for text in "abcd"]
    assert outputs == ["A", "B", "C", "D"]
    assert list_systems(model) == ["Triage.", "Billing.", "Billing.", "Billing.", "Triage.", "Triage."]
    messages = model.requests[-1].messages
    assert [message.text for message in messages if message.role == "user"] == ["a", "b", "c", "d"]
    assert "Charges." in model.requests[0].tools[0].description
    machine.run({"message": "e"}, model=(other_model := build_model("E")), session="other")
    assert list_systems(other_model) == ["Triage."]


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_handoff_works_in_every_protocol(protocol):
    machine = load_support_machine(f"protocol: {protocol}")
    model = build_model(transfer_to("technical"), protocol=protocol)
    model.replies.append(format_reply(AnswerReply("Which version?"), "native"))
    assert machine.run({"message": "a"}, model=model).output == {"text": "Which version?"}
    assert model.requests[1].messages[-1].text == "Ask for the version."


def test_transfer_limit_rejects_call_and_keeps_request_prefix():
    model = build_model(transfer_to("billing"), transfer_to("triage"), transfer_to("billing"), "Done.")
    assert load_support_machine("max_handoffs: 2").run({"message": "a"}, model=model).output == {"text": "Done."}
    first, *_, last = model.requests
    assert last.messages[-1].failed and "max_handoffs" in last.messages[-1].text
    assert (last.system, last.tools) == (first.system, first.tools)
    for request in model.requests:
        assert list(request.messages) == list(last.messages[: len(request.messages)])


def test_every_call_of_transferring_turn_gets_a_result():
    calls = [transfer_to("triage"), CallReply("refund"), transfer_to("triage")]
    model = build_model(transfer_to("billing"), calls, "Done.")
    load_support_machine().run({"message": "a"}, model=model)
    assert [message.failed for message in model.requests[-1].messages[-3:]] == [False, False, True]
    assert Path("refunds.txt").read_text() == "x"


def test_disabled_target_is_neither_offered_nor_resumed():
    machine = load_support_machine()
    model = build_model(transfer_to("technical"), "A", "B")
    machine.run({"message": "a"}, model=model, session="s")
    machine.run({"message": "b", "plan": "free"}, model=model, session="s")
    assert model.requests[-1].system == "Triage."
    assert [tool.name for tool in model.requests[-1].tools] == ["transfer_to_billing"]


def test_step_outputs_identify_answering_agent():
    suffix = "      - compute: ['{{ steps.triage }}', '{{ steps.billing }}', '{{ steps.technical }}']\n"
    result = load_support_machine(suffix=suffix).run({"message": "a"}, model=build_model(transfer_to("billing"), "A"))
    assert result.output == [{"text": "A"}, {"text": "A"}, None]


def test_retry_continues_in_target_without_repeating_call():
    model = build_model(transfer_to("billing"), CallReply("refund"), engine.Error("down"), "Done.")
    assert load_support_machine("retry: 2").run({"message": "a"}, model=model).output == {"text": "Done."}
    assert list_systems(model) == ["Triage.", "Billing.", "Billing.", "Billing."]
    assert Path("refunds.txt").read_text() == "x"


def test_paused_target_resumes_and_is_shown():
    model = build_model(transfer_to("billing"), CallReply("refund"), "Done.")
    paused = load_support_machine(refund_keys=", approve: true").run({"message": "a"}, model=model, session="s")
    assert paused.requests[0].step == "billing"
    assert engine.resume(paused.run_id, paused.requests[0].approve(), model=model).output == {"text": "Done."}
    shown = run_cli("show", paused.run_id).out
    assert "transfer_to_billing" in shown and "refunded" in shown
    assert run_cli("replay", paused.run_id).code == 0


def test_machine_target_keeps_its_own_active_agent_and_hands_back():
    write_test_file(
        """
        inputs: {message: string}
        steps:
          - {id: desk, ask: "{{ input.message }}", system: Desk., conversation: main, handoffs: [refunds]}
          - {id: refunds, ask: "{{ input.message }}", system: Refunds., handoffs: [./case.yaml]}
        """,
        "billing.yaml",
    )
    machine = load_test_machine("""
        inputs: {message: string}
        steps:
          - {id: triage, ask: "{{ input.message }}", system: Triage., conversation: main, handoffs: [./billing.yaml]}
    """)
    model = build_model(transfer_to("billing"), transfer_to("refunds"), "A", transfer_to("case"), "B", "C")
    assert [machine.run({"message": text}, model=model, session="s").output["text"] for text in "abc"] == list("ABC")
    assert list_systems(model) == ["Triage.", "Desk.", "Refunds.", "Refunds.", "Triage.", "Triage."]
    assert [message.text for message in model.requests[-1].messages if message.role == "user"] == list("abc")


def test_coverage_reports_missed_handoff():
    tests = """
    verifies:
      - test: bills
        given: {message: a}
        assuming: {triage: {$call: {tool: transfer_to_billing}}, billing: Done.}
        expect: {text: Done.}
    """
    load_support_machine(suffix=tests)
    report = run_cli("test", "case.yaml", "--coverage").out
    assert "from step `triage` to `technical`" in report and "to `billing`" not in report


def test_fuzzing_finds_failure_behind_handoff():
    write_test_file("""
        steps:
          - {id: triage, ask: Hello., handoffs: [billing]}
          - {id: billing, ask: Hello., returns: {amount: number}}
          - compute: "{{ steps.triage.text | upper }}"
    """)
    result = run_cli("test", "case.yaml", "--fuzz")
    assert result.code == 1 and "transfer_to_billing" in result.out


def test_graph_and_worst_case_include_targets():
    load_support_machine("max_handoffs: 2")
    assert run_cli("graph", "case.yaml").out.count("handoff") == 3
    assert "69 model calls" in run_cli("check", "case.yaml").out
