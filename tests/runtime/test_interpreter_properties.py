"""Properties of the interpreter, over generated machines."""

import asyncio
from contextlib import suppress
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st

import engine
from engine.language.nodes import Budget, ModelSpec
from engine.models.custom_client import CustomClientAdapter
from engine.runtime.budget import BudgetTracker
from engine.runtime.effects import HandlerWrapper
from engine.runtime.interpreter import interpret_program
from engine.runtime.live_handler import LiveHandler
from engine.runtime.model_resolver import ModelResolver
from engine.runtime.redaction.redactor import Redactor
from engine.runtime.scope import MachineFrame, RunContext
from support import generated
from support.generated import INPUTS, FakeBackend, generate_machines


class EffectRecorder(HandlerWrapper):
    """Records every request of the interpreter as (address, type, payload)."""

    def __init__(self, inner):
        super().__init__(inner)
        self.effects = []

    async def handle_effect(self, effect):
        self.effects.append(
            (effect.location.address, type(effect), [getattr(effect, name) for name in effect.__struct_fields__[1:2]])
        )
        return await super().handle_effect(effect)

    async def run_branches(self, location, run_branch, branch_count, concurrency):
        self.effects.append((location.address, "fork", branch_count))
        return await super().run_branches(location, run_branch, branch_count, concurrency)

    async def run_with_timeout(self, location, seconds, timeout_error, operation):
        self.effects.append((location.address, "timeout", seconds))
        return await super().run_with_timeout(location, seconds, timeout_error, operation)


def record_effects(machine, timing_seed):
    redactor = Redactor({})
    recorder = EffectRecorder(
        LiveHandler(
            CustomClientAdapter(FakeBackend(timing_seed)), Path.cwd(), Path.cwd() / "data", frozenset(), redactor
        )
    )
    frame = MachineFrame.create_root(
        RunContext(recorder, redactor, {}), machine.linked_program.program, ModelResolver(ModelSpec("test:model")), ()
    )
    with suppress(engine.EngineError):
        asyncio.run(interpret_program(frame, INPUTS, BudgetTracker(Budget())))
    return recorder.effects


@given(generate_machines(), st.integers(0, 99), st.sampled_from([None, id]))
def test_interpreter_matches_reference_evaluator(machine, timing_seed, listener):
    reference_backend = FakeBackend()
    try:
        expected = generated.compute_expected_result(machine, reference_backend)
    except generated.RequestFailedError as error:
        expected = str(error)
    backend = FakeBackend(timing_seed)
    try:
        actual = (
            generated.load_generated_machine(machine)
            .run(INPUTS, model=backend, on_event=listener, budget={"model_calls": 10**6})
            .output
        )
    except engine.EngineError as error:
        actual = error.message.partition("RequestFailedError: ")[2] or error
    assert actual == expected
    assert backend.request_counts == reference_backend.request_counts


@settings(max_examples=30)
@given(generate_machines())
def test_requests_and_addresses_do_not_depend_on_timing(machine):
    loaded_machine = generated.load_generated_machine(machine)
    first, second = (
        sorted(record_effects(loaded_machine, timing_seed), key=lambda entry: entry[0]) for timing_seed in (1, 2)
    )
    assert first == second


@settings(max_examples=30)
@given(generate_machines(races=True), st.integers(0, 99))
def test_effect_addresses_are_unique(machine, timing_seed):
    addresses = [address for address, *_ in record_effects(generated.load_generated_machine(machine), timing_seed)]
    assert len(set(addresses)) == len(addresses)
