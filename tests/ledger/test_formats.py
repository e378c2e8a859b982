"""A store that a release wrote must stay usable in every later release. The fixture files are never regenerated."""

import shutil
from pathlib import Path

import pytest

import engine
from engine.ledger.database import DATABASE_FILENAME
from support import commands
from support.machines import FakeModel, load_test_machine


@pytest.fixture(
    params=sorted(Path(__file__).with_name("formats").glob("*.db")), ids=lambda path: path.stem, autouse=True
)
def released_store(request):
    Path(".engine").mkdir()
    shutil.copyfile(request.param, f".engine/{DATABASE_FILENAME}")


def test_every_run_is_listed_verified_and_shown():
    runs = commands.run_cli("runs", "--format", "json").json
    assert [run["status"] for run in runs] == ["interrupted", "failed", "paused", "done"]
    for run in runs:
        assert commands.run_cli("show", run["run_id"], "--verify").code == 0
        assert "prompt: Six sevens?" in commands.run_cli("show", run["run_id"]).out


def test_done_run_replays():
    assert commands.run_cli("replay", "done").json == {"n": 42, "race": "failed", "slow": "timeout"}


@pytest.mark.parametrize(
    ("run_id", "replies"),
    [
        ("paused", [engine.Reply("approve")]),
        ("failed", []),
        ("interrupted", [engine.Reply("answer", {"stdout": "", "stderr": "", "exit_code": 0})]),
    ],
)
def test_unfinished_run_resumes(run_id, replies):
    Path("ready").touch()
    assert engine.resume(run_id, *replies, model=FakeModel(), workspace=".").output["n"] == 42


def test_session_is_available_to_a_new_run():
    load_test_machine("steps: [{ask: And then, conversation: main}]").run(
        model=(model := FakeModel("more")), session="talk"
    )
    assert [message.role for message in model.requests[0].messages][:3] == ["user", "assistant", "tool"]


def test_replay_tolerates_reworded_engine_prompts(monkeypatch):
    monkeypatch.setattr("engine.runtime.agent.prompts.REPAIR", "Once more: {reasons}")
    assert commands.run_cli("replay", "done").json["n"] == 42
