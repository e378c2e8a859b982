"""Repeated execution of a case, since a real model is nondeterministic."""

from collections import Counter

from msgspec import Struct

from engine.execution.options import create_model_resolver
from engine.execution.preflight import prepare_model_client
from engine.language import nodes
from engine.runtime import budget
from engine.runtime.model import Usage
from engine.runtime.program import LinkedProgram
from engine.testing.cases import TestConfig, TestResult, run_test_case
from engine.testing.errors import TestFailureError

_MAX_REPORTED_FAILURES = 3


class RepeatedTestResult(Struct, frozen=True):
    """The results of every repetition of one case."""

    results: list[TestResult]

    @property
    def pass_count(self) -> int:
        return sum(not result.failures for result in self.results)

    @property
    def usages(self) -> list[Usage]:
        return [usage for result in self.results for usage in result.usages]

    def aggregate_results(self, min_pass_percent: float) -> TestResult:
        """Return one combined result. It has the most common failures if fewer than `min_pass_percent` passed."""
        has_failed = self.pass_count * 100 < min_pass_percent * len(self.results)
        failures = self._get_most_common_failures() if has_failed else []
        seconds = sum(result.seconds for result in self.results)
        return TestResult(self.results[0].machine, self.results[0].case, failures, seconds, self.usages)

    def _get_most_common_failures(self) -> list[TestFailureError]:
        failures = [failure for result in self.results for failure in result.failures]
        if len(self.results) == 1:
            return failures
        counts = Counter((failure.position, failure.message, failure.detail) for failure in failures)
        return [
            TestFailureError(position, f"{message} (in {count} of {len(self.results)} runs)", detail)
            for (position, message, detail), count in counts.most_common(_MAX_REPORTED_FAILURES)
        ]


async def repeat_test_case(
    linked_program: LinkedProgram, case: nodes.TestCase, config: TestConfig, repeat_count: int
) -> RepeatedTestResult:
    """Run `case` `repeat_count` times, or once if it is fully stubbed and therefore deterministic."""
    results = [await run_test_case(linked_program, case, config)]
    if results[0].usages or case.real_names:
        results += [await run_test_case(linked_program, case, config) for _ in range(repeat_count - 1)]
    return RepeatedTestResult(results)


async def check_models(linked_program: LinkedProgram, config: TestConfig) -> None:
    """Raise `UsageError` if a model is not configured, which would otherwise appear as a pass rate of 0%."""
    program = linked_program.program
    resolver = create_model_resolver(program, config.options)
    await prepare_model_client(program, resolver, budget.merge_budgets(program.machine.budget), config.options)
