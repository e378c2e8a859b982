import json
import re
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from threading import Barrier

from support.ag_ui import build_resume_input, build_run_input, get_interrupt, join_text, parse_events
from support.applications import serve_application
from support.model_server import make_tool_call_response

USER_COUNT = 200
AMOUNTS = {f"user{index:03}": index % 80 + 1 for index in range(USER_COUNT)}


def find_names(value):
    return set(re.findall(r"user\d{3}", json.dumps(value)))


def test_application_has_under_20_lines():
    assert len(Path("machines/support/app.py").read_text().splitlines()) < 20


def test_concurrent_users_share_no_context_across_a_kill(start_model_server):
    all_runs_active = Barrier(USER_COUNT, timeout=120)

    def respond(request):
        system, *_, last = request.body["messages"]
        if last["content"].startswith("I am"):
            all_runs_active.wait()
            return make_tool_call_response(("remember", {"text": f"My name: {last['content']}"}))
        if last["content"] == "Refund my kettle.":
            return make_tool_call_response(("transfer_to_billing", {}))
        if last["content"] == "My name?":
            return system["content"]
        if "billing." in system["content"] and "refunded" not in last["content"]:
            return make_tool_call_response(("issue_refund", {"order": "kettle", "amount": 80}))
        return f"Result: {last['content']}"

    def post_input(name, run_input):
        headers = {"Authorization": f"Bearer demo-{name}"}
        return parse_events(client.post("/machines/support/ag-ui", json=run_input, headers=headers))

    def request_refund(name):
        post_input(name, build_run_input(f"I am {name}."))  # every user has the same thread id
        return get_interrupt(post_input(name, build_run_input("Refund my kettle.")))

    def complete_refund(name, other_name):
        approval = {"approved": True, "editedArgs": {"amount": AMOUNTS[name]}}
        assert post_input(name, build_resume_input(interrupts[other_name], approval))[-1]["code"] == "not_found"
        answer = join_text(post_input(name, build_resume_input(interrupts[name], approval)))
        assert f"refunded {AMOUNTS[name]} to {name}" in answer
        assert find_names(join_text(post_input(name, build_run_input("My name?", thread="new")))) == {name}

    model = start_model_server(respond)
    names = list(AMOUNTS)
    with ThreadPoolExecutor(USER_COUNT) as pool:
        with serve_application("machines/support") as client:
            interrupts = dict(zip(names, pool.map(request_refund, names), strict=True))
        with serve_application("machines/support") as client:
            list(pool.map(complete_refund, names, reversed(names)))
    assert {len(find_names(request.body)) for request in model.requests} == {1}
    with closing(sqlite3.connect("shop.db")) as database:
        assert sorted(database.execute("SELECT customer, amount FROM refunds")) == list(AMOUNTS.items())
