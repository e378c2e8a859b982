"""Conditional and editable approvals."""

import json
from pathlib import Path

import pytest

import engine
from engine import Message, ToolCall
from support.commands import run_cli
from support.machines import FakeModel, load_test_machine, write_test_file
from support.serving import ServerProcess
from support.terminal import PseudoTerminal

TOOLS = """
    from typing import Annotated
    from pydantic import Field

    def refund(customer: str, amount: Annotated[int, Field(gt=0)], note: str = "none") -> dict:
        return {"customer": customer, "amount": amount, "note": note}
"""
REFUND = """
    inputs: {amount: integer, limit: {type: integer, default: 100}}
    steps:
      - call: ./tools.py:refund
        with: {customer: ada, amount: "{{ input.amount }}", note: late}
        approve: {if: arguments.amount > input.limit, editable: [amount, note]}
"""


@pytest.fixture(autouse=True)
def write_tools():
    write_test_file(TOOLS, "tools.py")


def test_approval_is_requested_only_if_the_condition_holds():
    machine = load_test_machine(REFUND)
    assert [machine.run({"amount": amount}).status for amount in (100, 101)] == ["done", "paused"]


def test_false_condition_does_not_lift_a_permission():
    machine = load_test_machine("""
        steps: [{call: std/write_file, with: {path: a, content: b}, approve: {if: arguments.path != 'a'}}]
    """)
    assert [machine.run(allow=allow).status for allow in ([], ["write"])] == ["paused", "done"]


def test_edit_changes_only_its_argument_and_is_recorded():
    paused = load_test_machine(REFUND).run({"amount": 500})
    result = engine.resume(paused.run_id, paused.requests[0].approve(arguments={"amount": 50}))
    assert result.output == {"customer": "ada", "amount": 50, "note": "late"}
    assert 'approved with the edits {"amount": 50}' in run_cli("show", paused.run_id).out
    assert json.loads(run_cli("replay", paused.run_id).out) == result.output


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--approve", "--set", "customer=eve"], "`customer` cannot be edited"),
        (["--approve", "--set", "amount=-5"], "`amount`"),
        (["--approve", "--set", "amount"], "NAME=VALUE"),
        (["--deny", "--set", "amount=5"], "requires --approve"),
    ],
)
def test_invalid_edit_is_rejected_and_the_request_stays_pending(options, message):
    run_id = load_test_machine(REFUND).run({"amount": 500}).run_id
    rejected = run_cli("resume", run_id, *options)
    assert (rejected.code, message in rejected.err) == (2, True)
    assert json.loads(run_cli("resume", run_id, "--approve", "--set", "amount=50").out)["amount"] == 50


def test_edit_that_the_permissions_reject_keeps_the_run_waiting():
    result = load_test_machine("""
        permissions: {write: ["out/**"]}
        steps: [{call: std/write_file, with: {path: out/a, content: b}, approve: {editable: [path]}}]
    """).run()
    result = engine.resume(result.run_id, result.requests[0].approve({"path": "elsewhere"}))
    assert "not in the `write` list" in result.requests[0].prompt
    engine.resume(result.run_id, result.requests[0].approve({"path": "out/c"}))
    assert [path.name for path in (*Path("out").iterdir(), *Path().glob("elsewhere"))] == ["c"]


def test_failed_edited_call_can_be_edited_differently_on_resume():
    result = load_test_machine("steps: [{call: std/read_file, with: {path: a}, approve: {editable: [path]}}]").run()
    with pytest.raises(engine.EngineError, match="missing"):
        engine.resume(result.run_id, result.requests[0].approve({"path": "missing"}))
    (request,) = engine.resume(result.run_id).requests
    assert "def refund" in engine.resume(result.run_id, request.approve({"path": "tools.py"})).output["content"]


def test_model_is_told_of_the_edit_and_a_fixed_argument_is_not_editable():
    machine = load_test_machine("""
        inputs: {fixed: object}
        steps:
          - ask: Refund me.
            tools: [{call: "./tools.py:refund", with: "{{ input.fixed }}", approve: {editable: [amount, customer]}}]
    """)
    model = FakeModel(Message("assistant", tool_calls=(ToolCall("1", "refund", {"amount": 500}),)), "Done.")
    paused = machine.run({"fixed": {"customer": "ada"}}, model=model)
    with pytest.raises(engine.UsageError, match="`customer` cannot be edited"):
        engine.resume(paused.run_id, paused.requests[0].approve({"customer": "eve"}), model=model)
    engine.resume(paused.run_id, paused.requests[0].approve({"amount": 50}), model=model)
    assert 'before approving the call: {"amount": 50}' in model.requests[-1].messages[-1].text


@pytest.mark.parametrize(
    ("approval", "word"),
    [("{editable: [amuont]}", "amuont"), ("{editable: [customer]}", "customer"), ("{if: arguments.amuont}", "amuont")],
)
def test_check_rejects_unknown_and_fixed_arguments(approval, word):
    tool = f"{{call: './tools.py:refund', with: {{customer: ada}}, approve: {approval}}}"
    (diagnostic,) = engine.check(write_test_file(f"steps: [{{ask: Hi, tools: [{tool}]}}]"))
    assert word in diagnostic.message


def test_terminal_prompts_for_edits_and_confirms_them():
    with PseudoTerminal("run", write_test_file(REFUND), "-i", "amount=500") as terminal:
        for prompt, keys in [("[y/N/edit]", "e"), ("amount [500]", "50"), ('note ["late"]', ""), ("amount: 50\n", "y")]:
            terminal.wait_for_text(prompt)
            terminal.send_keys(f"{keys}\r")
        assert terminal.wait_for_exit() == 0
        assert '"amount": 50,' in terminal.text


def test_http_reply_carries_edits_and_an_invalid_one_is_unprocessable():
    with ServerProcess("serve", write_test_file(REFUND)) as server:
        run = server.post_run("case", {"amount": 500}, wait=True).json()
        url = f"/runs/{run['run_id']}/requests/{run['requests'][0]['id']}?wait=true"
        assert server.http.post(url, json={"verdict": "approve", "arguments": {"customer": "eve"}}).status_code == 422
        response = server.http.post(url, json={"verdict": "approve", "arguments": {"amount": 50}})
        assert response.json()["output"]["amount"] == 50


@pytest.mark.parametrize("last_step", ["{compute: 1}", "{ask_person: Continue}"])
@pytest.mark.parametrize("second_edits", [None, {"amount": 50}, {"note": "again"}])
def test_moved_call_that_ran_with_edited_arguments_pauses_as_in_doubt(last_step, second_edits):
    text = f"{REFUND}      - {last_step}\n"
    paused = load_test_machine(text).run({"amount": 500})
    engine.resume(paused.run_id, paused.requests[0].approve({"amount": 50}))
    edited = load_test_machine(text.replace("steps:", "steps:\n      - compute: 0"))
    (approval,) = engine.resume(paused.run_id, edited=edited).requests
    (request,) = engine.resume(approval.run_id, approval.approve(second_edits)).requests
    qualifier = "these" if second_edits == {"amount": 50} else "different"
    assert request.kind == "doubt"
    assert f"with {qualifier} arguments before the edit" in request.prompt
    assert '"amount":50,' in request.prompt
    assert "doubt" not in [pending.kind for pending in engine.resume(request.run_id, request.approve()).requests]


def test_new_call_is_not_in_doubt_because_another_ran_with_edited_arguments():
    paused = load_test_machine(REFUND).run({"amount": 500})
    engine.resume(paused.run_id, paused.requests[0].approve({"amount": 50}))
    edited = load_test_machine(REFUND.replace('"{{ input.amount }}"', "900"))
    (approval,) = engine.resume(paused.run_id, edited=edited).requests
    assert engine.resume(approval.run_id, approval.approve()).output["amount"] == 900


@pytest.mark.parametrize("callee", ["./tools.py:refund", "./refund.yaml"])
def test_edit_that_contains_a_secret_keeps_the_run_waiting(monkeypatch, callee):
    monkeypatch.setenv("REFUND_TOKEN", "token-5f2a9c71d3")
    write_test_file(
        "{machine: refund, inputs: {customer: string, amount: integer, note: string}, steps: [compute: '{{ input }}']}",
        "refund.yaml",
    )
    machine = load_test_machine("\n    secrets: [REFUND_TOKEN]" + REFUND.replace("./tools.py:refund", callee))
    paused = machine.run({"amount": 500})
    (request,) = engine.resume(paused.run_id, paused.requests[0].approve({"note": "a token-5f2a9c71d3"})).requests
    assert "the edit was rejected: `note` contains the secret REFUND_TOKEN" in request.prompt
    assert engine.resume(paused.run_id, request.approve({"note": "none"})).output["note"] == "none"
    assert "token-5f2a9c71d3" not in run_cli("show", paused.run_id, "--full").out
    monkeypatch.delenv("REFUND_TOKEN")
    assert json.loads(run_cli("replay", paused.run_id).out)["note"] == "none"


def test_show_escapes_invisible_characters_in_arguments_and_edits():
    visible_text = "é 👩🏽\u200d💻 ❤\ufe0f\u200d🔥 1\ufe0f\u20e3 می\u200cروم"
    paused = load_test_machine(REFUND).run({"amount": 500})
    engine.resume(paused.run_id, paused.requests[0].approve({"note": f"a\u200b\U000e0041\ufe0fb\u200d {visible_text}"}))
    output = run_cli("show", paused.run_id).out
    assert rf"a\u200b\udb40\udc41\ufe0fb\u200d {visible_text}" in output
    assert not set("\u200b\U000e0041") & set(output)
