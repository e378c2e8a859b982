"""Execution of one case of a `verifies` block."""

import time
from collections.abc import Sequence
from pathlib import Path

from msgspec import Struct, field
from msgspec.structs import replace

from engine.execution.options import RunOptions, create_model_resolver, get_allowed_capabilities
from engine.language import nodes
from engine.language.errors import UsageError
from engine.language.values import Json
from engine.runtime.effects import EffectHandler
from engine.runtime.model import Usage
from engine.runtime.model_resolver import ModelResolver
from engine.runtime.observer import CoverageRecorder
from engine.runtime.program import LinkedProgram
from engine.runtime.tool import Tool
from engine.testing.errors import TestFailureError
from engine.testing.expectations import check_expectations
from engine.testing.harness import OFFLINE_MODEL_RESOLVER, HarnessResult, TestHarness
from engine.testing.stub_handler import StubHandler
from engine.testing.stubs import StubSet
from engine.tools.deps import construct_deps, load_deps


class TestConfig(Struct, frozen=True):
    """The settings that all cases of a test command share."""

    options: RunOptions = field(default_factory=RunOptions)
    live: bool = False  # call the real model instead of its stubs
    coverage_recorder: CoverageRecorder | None = None


class TestResult(Struct, frozen=True):
    """The result of one case, which passed if `failures` is empty."""

    machine: nodes.MachineDefinition
    case: nodes.TestCase
    failures: list[TestFailureError]
    seconds: float
    usages: Sequence[Usage] = ()  # of each request to a real model


async def run_test_case(linked_program: LinkedProgram, case: nodes.TestCase, config: TestConfig) -> TestResult:
    """Run `case` against `linked_program`. Test failures are returned in the result, not raised."""
    start_time = time.perf_counter()
    usages: list[Usage] = []
    try:
        failures = await _collect_failures(linked_program, case, config, usages)
    except TestFailureError as failure:
        failures = [failure]
    return TestResult(linked_program.program.machine, case, failures, time.perf_counter() - start_time, usages)


async def _collect_failures(
    linked_program: LinkedProgram, case: nodes.TestCase, config: TestConfig, usages: list[Usage]
) -> list[TestFailureError]:
    stubs = StubSet(case, linked_program.program, config.live)
    if name_failures := list(stubs.iter_name_failures()):
        return name_failures
    if not ((case.expect and case.expect.value != {}) or case.expect_error or case.assertions):
        raise TestFailureError(case.position, "the test checks nothing; add `expect`, `expect_error` or `assert`")
    harness = TestHarness(
        linked_program,
        allowed_capabilities=get_allowed_capabilities(config.options),
        model_resolver=_select_model_resolver(linked_program, case, config),
        coverage_recorder=config.coverage_recorder,
        deps=_create_deps(linked_program, case),
    )
    files = case.files if _needs_workspace(linked_program, case) else None
    async with harness.create_environment(files) as live_handler:
        handler = StubHandler(live_handler, stubs, usages)
        result = await _run_session(harness, handler, case)
        failures = list(check_expectations(case, result, handler.calls, lambda: _read_files(live_handler.workspace)))
    # A real model may reach the expected result without consuming every stub.
    return failures if failures or (usages and config.live) else list(stubs.iter_unused_failures())


def _create_deps(linked_program: LinkedProgram, case: nodes.TestCase) -> object:
    if case.deps is None:
        return None
    try:
        if isinstance(case.deps.value, str):
            return load_deps(case.deps.value, linked_program.program.machine.path.parent)
        return construct_deps(linked_program.program, case.deps.value)
    except UsageError as error:
        raise TestFailureError(case.deps.position, error.message) from None


def _select_model_resolver(linked_program: LinkedProgram, case: nodes.TestCase, config: TestConfig) -> ModelResolver:
    if not (case.real_names or config.live):
        return OFFLINE_MODEL_RESOLVER
    resolver = create_model_resolver(linked_program.program, config.options)
    return replace(resolver, placeholder_model=None if config.live else resolver.default.name)


def _needs_workspace(linked_program: LinkedProgram, case: nodes.TestCase) -> bool:
    if case.files or case.real_names:
        return True
    programs = linked_program.program.list_reachable_programs()
    callees = (callee for program in programs for callee in program.callees.values())
    return any(isinstance(callee, Tool) and callee.metadata.hermetic for callee in callees)


async def _run_session(harness: TestHarness, handler: EffectHandler, case: nodes.TestCase) -> HarnessResult:
    """Run the machine once for each item of `given`, and return the last result."""
    for run_number, inputs in enumerate(case.inputs[:-1], 1):
        if error := (await harness.run_machine(handler, inputs)).error:
            raise TestFailureError(error.position or case.position, f"run {run_number} of the session failed: {error}")
    return await harness.run_machine(handler, case.inputs[-1])


def _read_files(workspace: Path) -> dict[str, Json]:
    paths = sorted(path for path in workspace.rglob("*") if path.is_file())
    return {path.relative_to(workspace).as_posix(): path.read_bytes().decode(errors="replace") for path in paths}
