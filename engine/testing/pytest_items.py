"""The pytest collection nodes for a machine file and its cases."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

from engine import api
from engine.execution.sync import run_sync_with_shared_loop
from engine.language.errors import UsageError
from engine.language.nodes import TestCase
from engine.runtime.program import LinkedProgram
from engine.testing.cases import TestConfig, run_test_case


class MachineFile(pytest.File):
    """Collects the `verifies` cases of one machine. An invalid machine is a collection error."""

    def collect(self) -> Iterator[pytest.Item]:
        try:
            linked_program = api.load(self.path).linked_program
        except UsageError as error:
            raise self.CollectError(str(error)) from None
        for case in linked_program.program.machine.cases:
            yield CaseItem.from_parent(self, name=case.name, linked_program=linked_program, case=case)


class CaseItem(pytest.Item):
    """One `verifies` case."""

    def __init__(self, *, linked_program: LinkedProgram, case: TestCase, **node_arguments: Any) -> None:
        super().__init__(**node_arguments)
        self._linked_program = linked_program
        self._case = case
        self.funcargs: dict[str, object] = {}  # some plugins fail on an item that has none

    def runtest(self) -> None:
        if failures := run_sync_with_shared_loop(
            run_test_case(self._linked_program, self._case, TestConfig())
        ).failures:
            pytest.fail("\n".join(failure.format_with_detail() for failure in failures), pytrace=False)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, self._case.position.line - 1, self.name
