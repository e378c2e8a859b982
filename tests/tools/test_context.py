"""`engine.Context` and the `deps` option."""

import asyncio
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import engine

TOOLS = """
from dataclasses import dataclass, field
import engine

@dataclass
class Services:
    user: str
    keys: list[str] = field(default_factory=list)

def create_services():
    return Services("from-factory")

def describe(context: engine.Context[Services], amount: int = 1) -> dict:
    context.report_progress("halfway")
    inputs = dict(context.inputs)
    context.inputs.clear()
    return {"user": context.deps.user, "run": context.run_id, "session": context.session, "inputs": inputs}

async def get_user(context: engine.Context[Services]) -> str:
    return context.deps.user

def fail_once(context: engine.Context[Services], **extra: int) -> None:
    context.deps.keys.append(context.idempotency_key)
    if len(context.deps.keys) % 2:
        raise ValueError("transient")

def has_deps(context: engine.Context) -> bool:
    return context.deps is not None

def has_optional_deps(context: engine.Context[Services | None]) -> bool:
    return context.deps is not None

def take_two(first: engine.Context, second: engine.Context) -> None: ...

def take_nested(contexts: list[engine.Context[int]]) -> None: ...
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ENGINE_HOME", str(tmp_path / "store"))
    Path("tools.py").write_text(TOOLS)


def load_steps(steps, rest=""):
    Path("m.yaml").write_text(f"machine: m\ninputs: {{n: {{default: 1}}}}\nsteps: {steps}\n{rest}")
    return engine.load("m.yaml")


def run_command(*arguments):
    return subprocess.run([sys.executable, "-m", "engine", *arguments], capture_output=True, text=True, check=False)


def test_context_describes_the_run_and_deps_are_not_stored():
    machine = load_steps("[{call: ./tools.py:describe}, {call: ./tools.py:describe}]")
    events = []
    deps = SimpleNamespace(user="ann", password="never-stored")
    result = machine.run({"n": 2}, deps=deps, session="s", run_id="r1", on_event=events.append)
    assert result.output == {"user": "ann", "run": "r1", "session": "s", "inputs": {"n": 2}}
    assert [event.text for event in events if isinstance(event, engine.events.ToolProgress)] == ["halfway\n"] * 2
    assert not any(b"never-stored" in path.read_bytes() for path in Path("store").rglob("*") if path.is_file())


def test_context_is_not_an_input():
    with pytest.raises(engine.InvalidMachine, match="context"):
        load_steps("[{call: ./tools.py:describe, with: {context: 1}}]")


@pytest.mark.parametrize(("name", "expected"), [("take_two", "keep one"), ("take_nested", "top-level annotation")])
def test_invalid_context_parameters_are_rejected(name, expected):
    with pytest.raises(engine.InvalidMachine, match=expected):
        load_steps(f"[{{call: ./tools.py:{name}}}]")


def test_concurrent_runs_keep_their_own_deps():
    machine = load_steps("[{call: ./tools.py:get_user}]")

    async def run_all():
        return await asyncio.gather(*(machine.arun(deps=SimpleNamespace(user=str(n))) for n in range(50)))

    assert [result.output["result"] for result in asyncio.run(run_all())] == [str(n) for n in range(50)]


def test_start_without_required_deps_runs_nothing():
    Path("inner.yaml").write_text("machine: inner\nsteps: [{call: ./tools.py:get_user}]")
    with pytest.raises(engine.UsageError, match="`get_user` requires `deps` of type `Services`"):
        load_steps("[{call: ./inner.yaml}]").run()
    assert engine.list_runs() == []


@pytest.mark.parametrize("name", ["has_deps", "has_optional_deps"])
def test_optional_deps(name):
    machine = load_steps(f"[{{call: ./tools.py:{name}}}]")
    assert [machine.run().output, machine.run(deps=0).output] == [{"result": False}, {"result": True}]


def test_resume_without_deps_keeps_the_request_pending():
    paused = load_steps("[{call: ./tools.py:get_user, approve: true}]").run(deps=SimpleNamespace(user="ann"))
    reply = paused.requests[0].approve()
    with pytest.raises(engine.UsageError, match="requires `deps`"):
        engine.resume(paused.run_id, reply)
    assert engine.get_run(paused.run_id).requests == paused.requests
    assert engine.resume(paused.run_id, reply, deps=SimpleNamespace(user="bob")).output == {"result": "bob"}
    assert run_command("replay", paused.run_id).returncode == 0


def test_signal_without_deps_is_not_stored():
    deps = SimpleNamespace(user="ann")
    paused = load_steps("[{wait: {signal: go}}, {call: ./tools.py:get_user}]").run(deps=deps)
    with pytest.raises(engine.UsageError, match="requires `deps`"):
        engine.send_signal(paused.run_id, "go", id="first")
    assert engine.resume(paused.run_id, deps=deps).status == "paused"
    assert engine.send_signal(paused.run_id, "go", id="first", deps=deps).output == {"result": "ann"}


def test_idempotency_key_is_equal_only_for_repeats_of_one_call():
    machine = load_steps("[{call: ./tools.py:fail_once, retry: {attempts: 2, delay: 0}}, {call: ./tools.py:fail_once}]")
    deps = SimpleNamespace(keys=[])
    for run_id in ("first", "second"):
        with pytest.raises(engine.EngineError, match="transient"):
            machine.run(deps=deps, run_id=run_id)
        engine.resume(run_id, deps=deps)
    assert deps.keys[::2] == deps.keys[1::2]
    assert len(set(deps.keys)) == 4


def test_deps_in_tests():
    cases = """verifies:
      - {test: mapping, deps: {user: ann}, real: [get_user], expect: {result: ann}}
      - {test: factory, deps: ./tools.py:create_services, real: [get_user], expect: {result: from-factory}}
      - {test: stubbed, assuming: {get_user: {result: x}}, expect: {result: x}}
      - {test: missing, real: [get_user], expect: {result: x}}
      - {test: invalid, deps: {name: ann}, real: [get_user], expect: {result: x}}"""
    load_steps("[{call: ./tools.py:get_user}]", cases)
    output = run_command("test", "m.yaml").stdout
    assert "3 passed" in output
    assert "add `deps` to the test" in output
    assert "`Services` raised TypeError" in output


def test_deps_option_of_commands():
    load_steps("[{call: ./tools.py:get_user}]")
    Path("rows.csv").write_text("n\n1\n2\n")
    option = ("--deps", "./tools.py:create_services")
    assert "from-factory" in run_command("run", "m.yaml", *option).stdout
    batch = ("batch", "m.yaml", "rows.csv", "--out", "-")
    missing = run_command(*batch)
    assert run_command(*batch, *option).stdout.count("from-factory") == 2
    assert (missing.returncode, "requires `deps`" in missing.stderr) == (2, True)
    assert "did you mean `create_services`" in run_command("run", "m.yaml", "--deps", "tools.py:create_service").stderr
