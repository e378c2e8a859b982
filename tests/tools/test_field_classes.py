"""Pydantic models and dataclasses as `inputs`, `outputs` and `returns`, and machines in packages."""

import json
import shutil
import subprocess
import sys
from dataclasses import make_dataclass
from pathlib import Path

import pytest

import engine

MODELS = """
import dataclasses, datetime, uuid
from typing import Annotated, Literal
import msgspec
from pydantic import BaseModel, Field, RootModel, SecretStr, field_validator

class Ticket(BaseModel):
    order: str = Field(description="The order's id", examples=["a1"])
    priority: Literal["low", "high"] = "low"
    tags: list[str] = Field(default_factory=list)
    note: str | None = None

    @field_validator("order", "note")
    @classmethod
    def normalize(cls, value):
        if not value.upper().startswith("A"):
            raise ValueError("must start with A")
        return value.upper()

@dataclasses.dataclass
class Range:
    low: int
    high: int = 10

    def __post_init__(self):
        if self.low > self.high:
            raise ValueError("low exceeds high")

class Tree(BaseModel):
    sender: str = Field(alias="from")
    time: datetime.datetime | None = None
    children: list[Tree] = []

class Generated(BaseModel):
    id: uuid.UUID = Field(default_factory=uuid.uuid4)

class Impossible(BaseModel):
    code: str

    @field_validator("code")
    @classmethod
    def reject(cls, value):
        raise ValueError("never")

class Secret(BaseModel):
    key: SecretStr

class Renamed(BaseModel):
    name: str = Field(validation_alias="fullName")

class Failure(BaseModel):
    error: str

@dataclasses.dataclass
class Constrained:
    size: Annotated[int, msgspec.Meta(gt=0)]

class Names(RootModel[list[str]]): ...

class Plain: ...
"""
TICKET = {"order": "A1", "priority": "low", "tags": [], "note": None}


class ScriptedModel:
    def __init__(self, *answers):
        self.answers = list(answers)
        self.requests = []

    async def stream(self, request):
        self.requests.append(request)
        yield engine.Done(engine.Message("assistant", json.dumps(self.answers.pop(0))), engine.Usage())


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ENGINE_HOME", str(tmp_path / "store"))
    Path("models.py").write_text(MODELS)


def load_text(text, name="m"):
    Path(f"{name}.yaml").write_text(f"machine: {name}\n{text}")
    return engine.load(f"{name}.yaml")


def load_echo(class_name):
    return load_text(f"inputs: ./models.py:{class_name}\nsteps: [{{return: '{{{{ input }}}}'}}]")


def run_command(*arguments):
    return subprocess.run([sys.executable, "-m", "engine", *arguments], capture_output=True, text=True, check=False)


def test_inputs_are_converted_and_defaults_are_not_validated():
    machine = load_echo("Ticket")
    assert machine.run({"order": "a1"}).output == TICKET
    assert machine.run(make_dataclass("Order", ["order"])("a1")).output == TICKET


@pytest.mark.parametrize(("inputs", "expected"), [({"low": 11}, "low exceeds high"), ({"low": 1, "hig": 2}, "`high`")])
def test_invalid_inputs_start_no_run(inputs, expected):
    with pytest.raises(engine.UsageError, match=expected):
        load_echo("Range").run(inputs)
    assert engine.list_runs() == []


def test_aliases_and_recursion():
    output = load_echo("Tree").run({"from": "a", "children": [{"from": "b", "time": "2027-01-01 09:00"}]}).output
    assert output["children"] == [{"from": "b", "time": "2027-01-01T09:00:00", "children": []}]


def test_generated_default_survives_a_resume():
    machine = load_text("""inputs: ./models.py:Generated
steps: [{ask_person: "{{ input.id }}"}, {return: "{{ input.id }}"}]""")
    [request] = machine.run().requests
    assert engine.resume(request.run_id, request.answer("ok")).output == request.prompt


def test_model_repairs_a_rejected_answer_and_replay_imports_nothing():
    machine = load_text("outputs: ./models.py:Ticket\nsteps: [{ask: Go, returns: ./models.py:Ticket}]")
    model = ScriptedModel({"order": "b1"}, {"order": "a1"})
    assert machine.run(model=model, run_id="first").output == TICKET
    assert model.requests[0].schema["properties"]["order"]["description"] == "The order's id"
    assert "must start with A" in model.requests[1].messages[-1].text
    Path("models.py").write_text("raise SystemExit('imported')")
    for command in ("replay", "show"):
        result = run_command(command, "first")
        assert result.returncode == 0, result.stderr
    assert engine.get_run("first").output == TICKET


def test_resume_after_the_repairs_are_exhausted():
    machine = load_text("steps: [{ask: Go, returns: ./models.py:Ticket}]")
    with pytest.raises(engine.EngineError, match="must start with A"):
        machine.run(model=ScriptedModel(*[{"order": "b1"}] * 9), run_id="first")
    assert engine.resume("first", model=ScriptedModel({"order": "a1"})).output == TICKET


def test_user_is_asked_again():
    [request] = load_text("steps: [{ask_person: Order?, returns: ./models.py:Ticket}]").run().requests
    [request] = engine.resume(request.run_id, request.answer({"order": "b1"})).requests
    assert "must start with A" in request.prompt
    assert engine.resume(request.run_id, request.answer({"order": "a1"})).output == TICKET


def test_assumed_answer_is_converted():
    machine = load_text("steps: [{id: order, ask_person: Order?, returns: ./models.py:Ticket}]")
    assert machine.run(assuming={"order": {"order": "a1"}}).output == TICKET


def test_signal_payload():
    machine = load_text("steps: [{wait: {signal: go}, returns: ./models.py:Ticket}]")
    run_id = machine.run().run_id
    with pytest.raises(engine.EngineError, match="must start with A"):
        engine.send_signal(run_id, "go", {"order": "b1"})
    assert engine.resume(run_id).status == "paused"
    assert engine.send_signal(run_id, "go", {"order": "a1"}).output == TICKET


def test_corrected_validator_applies_on_resume():
    with pytest.raises(engine.EngineError, match="low exceeds high") as raised:
        load_text("outputs: ./models.py:Range\nsteps: [{return: {low: 11}}]").run()
    assert raised.value.kind == "output"
    Path("models.py").write_text(MODELS.replace("self.low > self.high", "False"))
    assert engine.resume(raised.value.run_id).output == {"low": 11, "high": 10}


def test_called_machine_validates_its_inputs():
    load_echo("Ticket")
    outer = load_text("inputs: {id: string}\nsteps: [{call: ./m.yaml, with: {order: '{{ input.id }}'}}]", "outer")
    assert outer.run({"id": "a1"}).output == TICKET
    with pytest.raises(engine.EngineError, match=r"bad input for `m`.*must start with A"):
        outer.run({"id": "b1"})


def test_check_knows_the_fields():
    with pytest.raises(engine.InvalidMachine, match="did you mean `order`"):
        load_text("inputs: ./models.py:Ticket\nsteps: [{return: '{{ input.ordr }}'}]")


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("Tickt", "did you mean `Ticket`"),
        ("Secret", "asterisks"),
        ("Renamed", "`fullName` is excluded from serialization, or has another alias"),
        ("Failure", "no field may be named `error`"),
        ("Constrained", "msgspec"),
        ("Names", "named fields"),
        ("Plain", "cannot be used as fields"),
    ],
)
def test_unusable_classes_fail_check(name, expected):
    with pytest.raises(engine.InvalidMachine, match=expected):
        load_echo(name)


def test_tests_fuzzing_and_batches_run_the_validators():
    load_text("""inputs: ./models.py:Range
steps: [{id: triage, ask: "Go {{ input.low }} {{ input.high }}", returns: ./models.py:Ticket}]
verifies:
  - {test: repair, given: {low: 1}, assuming: {triage: [{order: b}, {order: a1}]}, expect: {order: A1}}
  - {test: invalid, given: {low: 11}, expect_error: {kind: input}}""")
    result = run_command("test", "m.yaml", "--fuzz")
    assert result.returncode == 0, result.stdout + result.stderr
    load_echo("Impossible")
    result = run_command("test", "m.yaml", "--fuzz")
    assert "reject every generated value" in result.stdout + result.stderr
    load_echo("Ticket")
    Path("rows.csv").write_text("order\nb1\na1\n")
    output = run_command("batch", "m.yaml", "rows.csv", "--out", "-").stdout
    assert "must start with A" in output
    assert "A1" in output


@pytest.fixture
def package(tmp_path, monkeypatch):
    directory = tmp_path / "site" / "acme_flows"
    (directory / "billing").mkdir(parents=True)
    (directory / "__init__.py").write_text("raise SystemExit('imported')")
    (directory / "base.yaml").write_text("machine: base\nsteps: [{return: {total: 3}}]")
    (directory / "billing/refund.yaml").write_text("machine: refund\nsteps: [{call: ../base.yaml}]")
    monkeypatch.syspath_prepend(directory.parent)
    monkeypatch.setenv("PYTHONPATH", str(directory.parent), prepend=":")
    return directory


@pytest.mark.parametrize("reference", ["pkg:acme_flows/billing/refund.yaml", "pkg:acme_flows.billing/refund.yaml"])
def test_packaged_machine(package, reference):
    assert engine.load(reference).run().output == {"total": 3}
    assert json.loads(run_command("run", reference).stdout) == {"total": 3}
    [request] = load_text(f"steps: [{{ask_person: Go?}}, {{call: '{reference}'}}]").run().requests
    shutil.rmtree(package)
    assert engine.resume(request.run_id, request.answer("yes")).output == {"total": 3}


@pytest.mark.parametrize(
    ("reference", "expected"),
    [
        ("pkg:acme_absent/base.yaml", "is not installed"),
        ("pkg:acme_flows/bas.yaml", "did you mean `base.yaml`"),
        ("pkg:acme_flows/../m.yaml", "invalid package reference"),
        ("pkg:acme-flows/base.yaml", "import name"),
    ],
)
def test_invalid_package_references(package, reference, expected):
    with pytest.raises(engine.InvalidMachine, match=expected):
        load_text(f"steps: [{{call: '{reference}'}}]")
    with pytest.raises(engine.UsageError, match=expected):
        engine.load(reference)
