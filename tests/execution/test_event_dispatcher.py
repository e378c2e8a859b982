"""Events that grow with the run are redacted incrementally."""

import pytest

import engine
from engine.runtime.redaction.redactor import Redactor
from support.machines import FakeModel, load_test_machine

KEY = "key-0123456789"
LOOP = """
    inputs: {n: integer, text: string}
    steps:
      - while: loop.seen | length < input.n
        accumulate: {seen: [], byname: {}}
        do:
          compute:
            seen: "{{ loop.seen + [{'text': input.text}] }}"
            byname: "{{ {input.text: loop.seen | length, 'last': [input.text] if loop.seen | length is odd else 1} }}"
"""
CHAT = """
    inputs: {n: integer, text: string}
    steps:
      - for_each: range(input.n)
        do: {ask: "{{ input.text }}", conversation: chat}
"""


@pytest.fixture(autouse=True)
def set_api_key(monkeypatch):
    monkeypatch.setenv("SOME_API_KEY", KEY)


def collect_events(machine, n, text):
    events = []
    model = FakeModel(*["Yes."] * n)
    load_test_machine(machine).run({"n": n, "text": text}, store=None, model=model, on_event=events.append)
    return [event for event in events if isinstance(event, engine.events.StepFinished | engine.events.ModelCalled)]


@pytest.mark.parametrize("machine", [LOOP, CHAT])
def test_incremental_redaction_equals_full_redaction(machine):
    assert collect_events(machine, 6, f"a {KEY}") == collect_events(machine, 6, "a [secret SOME_API_KEY]")


@pytest.mark.parametrize("machine", [LOOP, CHAT])
def test_scanned_size_is_linear_in_the_iteration_count(machine, monkeypatch):
    sizes = []
    redact = Redactor.redact
    monkeypatch.setattr(Redactor, "redact", lambda self, value: sizes.append(len(repr(value))) or redact(self, value))

    def measure_scanned_size(n):
        sizes.clear()
        collect_events(machine, n, KEY)
        return sum(sizes)

    assert measure_scanned_size(100) < 11 * measure_scanned_size(10)


def test_base64_secret_in_an_input_is_redacted():
    assert "a2V5LTAxMjM0NTY3OD" not in repr(collect_events(LOOP, 2, "a2V5LTAxMjM0NTY3ODk="))
