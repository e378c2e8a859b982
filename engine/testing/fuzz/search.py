"""The search for inputs and responses that make a machine fail. Each finding is shrunk to a test case."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import AsyncExitStack, contextmanager, suppress
from tempfile import TemporaryDirectory

import hypothesis
from hypothesis import strategies as st
from hypothesis.configuration import set_hypothesis_home_dir, storage_directory
from hypothesis.errors import Flaky, Unsatisfiable
from msgspec import Struct

from engine.language import nodes
from engine.language.diagnostics import Position
from engine.language.errors import ControlFlowSignal, EngineError
from engine.language.values import Json
from engine.runtime import budget
from engine.runtime.effects import EffectHandler
from engine.runtime.program import LinkedProgram
from engine.testing.case_recorder import CaseRecorder
from engine.testing.cases import TestResult
from engine.testing.errors import TestFailureError
from engine.testing.fuzz.generator import ValueGenerator
from engine.testing.fuzz.handler import FuzzHandler, GenerationError
from engine.testing.fuzz.seeds import SeedValues
from engine.testing.harness import TestHarness

MAX_FINDINGS = 5
_MAX_STEPS_PER_RUN = 20_000
# Effort is counted rather than timed, so that the search does not depend on CPU speed. A step costs one unit.
_EFFORT_PER_CALL = 8
_EFFORT_PER_DRAW = 4
_EFFORT_PER_RUN = 500  # on average; a machine that needs more gets fewer runs
_EFFORT_FOR_SHRINKING = 100_000


class FuzzResult(Struct, frozen=True):
    """The result of fuzzing one machine."""

    test_result: TestResult  # has one failure per finding, whose detail is a case that reproduces it
    run_count: int
    effort_exhausted: bool  # the effort limit ended the search before `max_runs`
    unexplored: dict[Position, str]  # the positions that no run got past, with the reason for each


class _Finding(Struct, frozen=True):
    error: EngineError
    position: Position
    inputs: Json
    recorder: CaseRecorder

    @property
    def signature(self) -> tuple[str, Position]:
        """Findings with equal signatures are duplicates."""
        return self.error.kind, self.position

    def to_failure(self) -> TestFailureError:
        name = f"no {self.error.kind} error " + (f"in {self.error.step}" if self.error.step else "ends the run")
        return TestFailureError(self.position, str(self.error), self.recorder.format_failing_case(name, self.inputs))


class _FindingSignal(ControlFlowSignal):
    """Marks the current example as failing, so that Hypothesis shrinks it."""


class _EffortExhausted(BaseException):
    """Ends a search. It is outside the exception tree, because Hypothesis treats any `Exception` as a failure."""


def fuzz_machine(linked_program: LinkedProgram, seed: int, max_runs: int) -> FuzzResult:
    """Search for up to `MAX_FINDINGS` failures, with at most `max_runs` runs for each. `seed` determines the search."""
    start_time = time.perf_counter()
    machine = linked_program.program.machine
    max_steps = budget.merge_budgets(budget.DEFAULT_BUDGET, machine.budget).steps or _MAX_STEPS_PER_RUN
    harness = TestHarness(linked_program, budget_override=nodes.Budget(steps=min(max_steps, _MAX_STEPS_PER_RUN)))
    exit_stack = AsyncExitStack()
    with _use_temporary_hypothesis_directory(), asyncio.Runner() as async_runner:
        live_handler = async_runner.run(exit_stack.enter_async_context(harness.create_environment({})))
        search = _FuzzSearch(harness, live_handler, async_runner, max_runs)
        try:
            while len(search.findings) < MAX_FINDINGS and search.search_once(seed):
                pass
        finally:
            async_runner.run(exit_stack.aclose())
    failures = sorted((finding.to_failure() for finding in search.findings), key=lambda failure: failure.position)
    case = nodes.TestCase(name="fuzz", position=machine.position)
    test_result = TestResult(machine, case, failures, time.perf_counter() - start_time)
    effort_exhausted = search.run_count < max_runs and search.remaining_effort <= 0
    return FuzzResult(test_result, search.run_count, effort_exhausted, search.unexplored)


class _FuzzSearch:
    def __init__(
        self, harness: TestHarness, live_handler: EffectHandler, async_runner: asyncio.Runner, max_runs: int
    ) -> None:
        self._harness = harness
        self._live_handler = live_handler
        self._async_runner = async_runner
        self._max_runs = max_runs
        self._program = harness.linked_program.program
        self._seeds = SeedValues(self._program)
        machines = [program.machine for program in self._program.list_reachable_programs()]
        self._outputs_positions = {machine.outputs.position for machine in machines if machine.outputs}
        self._current_finding: _Finding | None = None  # the one being shrunk
        self._generation_errors: dict[Position, str] = {}
        self._generated_positions: set[Position] = set()
        self.findings: list[_Finding] = []
        self.remaining_effort = 0
        self.run_count = 0  # excludes the runs made while shrinking

    @property
    def unexplored(self) -> dict[Position, str]:
        errors = self._generation_errors.items()
        return {position: reason for position, reason in errors if position not in self._generated_positions}

    def search_once(self, seed: int) -> bool:
        """Search for a new finding, shrink it and append it to `findings`. Return whether there was one."""
        self._current_finding = None
        self.remaining_effort = self._max_runs * _EFFORT_PER_RUN

        @hypothesis.seed(seed)
        @_build_settings(self._max_runs)
        @hypothesis.given(st.data())
        def run_examples(data: st.DataObject) -> None:
            self._run_example(data)

        with suppress(_FindingSignal, _EffortExhausted, Flaky, Unsatisfiable):
            run_examples()
        self.findings += filter(None, [self._current_finding])
        return self._current_finding is not None

    def _run_example(self, data: st.DataObject) -> None:
        if self.remaining_effort <= 0:
            raise _EffortExhausted
        finding = self._async_runner.run(self._run_machine(ValueGenerator(data, self._seeds)))
        if self._current_finding is None:
            self.run_count += 1
        if finding is None or any(finding.signature == previous.signature for previous in self.findings):
            return
        if self._current_finding is None:
            self.remaining_effort = _EFFORT_FOR_SHRINKING
        elif finding.signature != self._current_finding.signature:
            return  # a later search will find it
        self._current_finding = finding
        raise _FindingSignal

    async def _run_machine(self, generator: ValueGenerator) -> _Finding | None:
        handler = FuzzHandler(self._live_handler, self._program, generator, self._seeds)
        recorder = CaseRecorder(handler)
        try:
            inputs = handler.generate_inputs()
            result = await self._harness.run_machine(recorder, inputs)
        except GenerationError as generation_error:
            self._generation_errors[generation_error.position] = generation_error.reason
            return None
        except TestFailureError as failure:  # a stub response, reused as a seed value, is invalid at this step
            self._generation_errors[failure.position] = failure.message
            return None
        finally:
            self._generated_positions |= handler.generated_positions
            self.remaining_effort -= handler.call_count * _EFFORT_PER_CALL + generator.draw_count * _EFFORT_PER_DRAW
        self.remaining_effort -= result.step_count
        if (error := result.error) is None or not self._is_finding(error):
            return None
        return _Finding(error, error.position or self._program.machine.position, inputs, recorder)

    def _is_finding(self, error: EngineError) -> bool:
        """Return whether `error` is a bug. The others are intended: `fail`, `ensure`, a budget or a failed call."""
        return error.kind in ("expression", "limit", "input") or error.position in self._outputs_positions


def _build_settings(max_runs: int) -> hypothesis.settings:
    return hypothesis.settings(
        hypothesis.settings.get_profile("default"),
        max_examples=max_runs,
        phases=(hypothesis.Phase.generate, hypothesis.Phase.shrink),
        database=None,
        deadline=None,
        report_multiple_bugs=False,
        suppress_health_check=list(hypothesis.HealthCheck),
        verbosity=hypothesis.Verbosity.quiet,
    )


@contextmanager
def _use_temporary_hypothesis_directory() -> Iterator[None]:
    """Keep Hypothesis from writing its caches to the user's current directory."""
    original_directory = storage_directory(intent_to_write=False).path
    with TemporaryDirectory(prefix="engine-fuzz-", ignore_cleanup_errors=True) as directory:
        set_hypothesis_home_dir(directory)
        try:
            yield
        finally:
            set_hypothesis_home_dir(original_directory)
