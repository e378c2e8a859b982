"""Hand-offs, paused turns and the inbox, on a cluster."""

import pytest

from engine.runtime.agent import prompts
from support.machines import write_test_file
from support.model_server import ModelServer, make_tool_call_response

pytestmark = pytest.mark.cluster

MACHINE = """
    model: {name: "openai:m", base_url: "%s"}
    inputs: {text: string}
    steps:
      - {id: triage, ask: "{{ input.text }}", conversation: chat, inbox: steer, handoffs: [billing]}
      - id: billing
        ask: "{{ input.text }}"
        system: Billing.
        tools: {refund: {call: std/calculate, approve: true}}
"""


def test_paused_turn_is_seen_steered_completed_and_cancelled(cluster):
    transfer = make_tool_call_response(("transfer_to_billing", {}))
    refund = make_tool_call_response(("refund", {"expression": "2 + 2"}))
    with ModelServer(transfer, refund, refund, "Refunded.", "Bye.") as model_server:
        file = write_test_file(MACHINE % model_server.url)
        cluster.start_worker()
        session = cluster.run_id

        def select_run(name):
            cluster.run_id = f"{session}-{name}"
            return cluster

        for name in ("first", "second"):
            assert select_run(name).run_machine(file, name, "--session", session).code == 3
        assert select_run("second").run_command("cancel").code == 0
        assert select_run("first").run_command("signal", "steer", "Use euros.").code == 0
        assert cluster.resume_run("--approve").json == cluster.run_command("replay").json == {"text": "Refunded."}
        assert select_run("third").run_machine(file, "third", "--session", session).json == {"text": "Bye."}
    second, third = (
        [message["content"] for message in model_server.requests[index].body["messages"] if message.get("content")]
        for index in (2, 4)
    )
    start = ["Billing.", "first", prompts.TRANSFERRED.format(name="billing")]
    assert second == [*start, prompts.PAUSED_RESULT, prompts.PAUSED_TURN, "second"]
    stopped_turn = ["second", prompts.STOPPED_RESULT, prompts.STOPPED_TURN]
    assert third == [*start, "4", "Use euros.", "Refunded.", *stopped_turn, "third"]


def test_sessions_do_not_share_memories(cluster):
    file = write_test_file("""
        inputs: {text: string}
        steps:
          - {call: std/remember, with: {text: "note {{ input.text }}"}}
          - {call: std/recall, with: {query: note}}
    """)
    cluster.start_worker()
    prefix = cluster.run_id
    for user in ("ann", "bob"):
        cluster.run_id = f"{prefix}-{user}"
        memories = cluster.run_machine(file, user, "--session", cluster.run_id).json["memories"]
        assert [memory["text"] for memory in memories] == [f"note {user}"]
