"""`ChatApp`, mounted in FastAPI."""

from pathlib import Path

import pytest

from engine import UsageError
from engine.serve import ChatApp
from support.ag_ui import build_resume_input, build_run_input, get_interrupt, join_text, parse_events
from support.applications import serve_application
from support.machines import write_test_file
from support.polling import wait_until

APPLICATION = """
from fastapi import FastAPI
from engine.serve import ChatApp, User

async def authenticate(request):
    if name := request.headers.get("x-user"):
        return User(name, f"request of {name}", {"plan": "secret-plan"}, can_approve=name != "guest")

chat = ChatApp("gated.yaml", "broken.yaml", authenticate=authenticate, load_deps=lambda name: f"recovery of {name}")
app = FastAPI(lifespan=chat.lifespan)
app.mount("/chat", chat)
"""
TOOLS = '''
import asyncio
from pathlib import Path
import engine

async def read_deps(context: engine.Context[str], gate: str) -> str:
    """Return the deps once the file `gate` exists."""
    Path("started").touch()
    while not Path(gate).exists():
        await asyncio.sleep(0.02)
    return context.deps
'''
MACHINE = """
inputs: {plan: string, message: string}
steps: [{call: ./deps.py:read_deps, with: {gate: "{{ input.message }}"}, approve: true, idempotent: true}]
"""
APPROVAL = {"verdict": "approve"}


@pytest.fixture(autouse=True)
def write_application(chat_machines):
    for name, text in {"app.py": APPLICATION, "deps.py": TOOLS, "gated.yaml": MACHINE}.items():
        write_test_file(text, name)


def post_as(client, name, path, body):
    return client.post(path, json=body, headers={"x-user": name})


def post_message(client, name, text, machine="gated"):
    body = {"model": machine, "messages": [{"role": "user", "content": text}], "user": "ada"}
    return post_as(client, name, "/v1/chat/completions", body)


def start_paused_run(client, name, gate):
    """Return the paths of the run and of its pending request."""
    run = post_message(client, name, gate).json()["engine"]
    return f"/runs/{run['run_id']}", f"/runs/{run['run_id']}/requests/{run['requests'][0]['id']}"


def test_only_the_owner_can_access_a_run_after_a_restart():
    with serve_application() as client:
        run_path, request_path = start_paused_run(client, "bob", ".")
    with serve_application() as client:
        for name, expected_status in (("ada", 404), ("", 401)):
            assert client.get(run_path, headers={"x-user": name}).status_code == expected_status
            assert post_as(client, name, request_path, APPROVAL).status_code == expected_status
            assert post_as(client, name, f"{run_path}/cancel", {}).status_code == expected_status
        response = post_as(client, "bob", f"{request_path}?wait=true", APPROVAL)
        assert response.json()["output"] == {"result": "request of bob"}
        assert "secret-plan" not in response.text


def test_killed_run_is_recovered_with_the_deps_of_its_owner():
    with serve_application() as client:
        run_path, request_path = start_paused_run(client, "ada", "gate")
        post_as(client, "ada", request_path, APPROVAL)
        wait_until(Path("started").exists)
    Path("gate").touch()
    with serve_application() as client:
        run = client.get(f"{run_path}?wait=true", headers={"x-user": "ada"}).json()
    assert run["output"] == {"result": "recovery of ada"}


def test_guards_of_the_mounted_routes():
    with serve_application() as client:

        def post_input(name, run_input):
            return parse_events(post_as(client, name, "/machines/gated/ag-ui", run_input))

        assert get_interrupt(post_input("ada", build_run_input(".")))["reason"] == "confirmation"
        events = post_input("guest", build_run_input("."))
        assert (join_text(events), events[-1]["outcome"]["type"]) == ("Paused: `read_deps` needs approval.", "success")
        run_id = events[0]["metadata"]["engineRunId"]
        (request,) = client.get(f"/runs/{run_id}", headers={"x-user": "guest"}).json()["requests"]
        resume = build_resume_input({"id": f"{run_id}:{request['id']}"}, {"approved": True})
        assert post_input("guest", resume)[-1]["code"] == "forbidden"
        assert post_as(client, "guest", f"/runs/{run_id}/requests/{request['id']}", APPROVAL).status_code == 403
        assert post_as(client, "guest", f"/runs/{run_id}/cancel", {}).json()["status"] == "cancelled"

        assert client.get("/v1/models").json()["error"]["code"] == "invalid_api_key"
        form = client.post(
            "/machines/gated/ag-ui", content="{}", headers={"x-user": "ada", "content-type": "text/plain"}
        )
        assert (form.status_code, form.json()["type"]) == (415, "RUN_ERROR")
        failure = post_message(client, "ada", "Hello", "broken")
        assert (failure.json()["error"]["code"], "out of stock" in failure.text) == ("run_failed", False)
    assert not Path("started").exists()


def test_constructor_rejects_a_shared_session_and_a_machine_without_a_text_input():
    with pytest.raises(TypeError, match="`session`"):
        ChatApp("plain.yaml", authenticate=lambda _: None, session="shared")
    with pytest.raises(UsageError, match="no string input"):
        ChatApp(write_test_file("steps: [{compute: 1}]"), authenticate=lambda _: None)
