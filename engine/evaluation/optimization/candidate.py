"""A version of the machine. It is linked from memory, as the exact text that would be written."""

from collections.abc import Mapping
from pathlib import Path

from msgspec import Struct

from engine.evaluation.optimization.yaml_editor import set_step_key
from engine.execution.loader import link_and_check
from engine.language import nodes, walk
from engine.language.errors import BaseError
from engine.language.sources import SourceCache
from engine.language.values import Json
from engine.runtime.program import LinkedProgram
from engine.testing.cases import TestConfig, run_test_case


class RejectedCandidateError(BaseError):
    """A candidate cannot be used. The argument is the reason."""


class Candidate(Struct, frozen=True):
    """A machine, and in `files` the text of its own `path` and of the example files that it adds."""

    linked_program: LinkedProgram
    path: Path
    files: Mapping[Path, str]

    @classmethod
    def from_original(cls, linked_program: LinkedProgram, output_path: Path) -> Candidate:
        """Return the unchanged machine, whose edited versions have the path `output_path`."""
        text = linked_program.source_texts[linked_program.program.machine.path]
        return cls(linked_program, output_path, {output_path: text})

    def list_steps(self) -> list[nodes.AskStep]:
        """Return the `ask` steps in the machine's own file. An edit does not change their indexes."""
        machine = self.linked_program.program.machine
        steps = (step for step in walk.iter_machine_steps(machine) if isinstance(step, nodes.AskStep))
        return [step for step in steps if step.position.file == str(machine.path)]

    def get_step_name(self, step_index: int) -> str:
        """Return the id of a step, or else a name derived from its index."""
        return self.list_steps()[step_index].id or f"ask-{step_index + 1}"

    def get_examples_path(self, step_index: int) -> Path:
        """Return the path of the example file that is generated for a step."""
        return self.path.with_suffix(f".{self.get_step_name(step_index)}.jsonl")

    def edit_step(self, step_index: int, key: str, value: Json, examples_text: str | None = None) -> Candidate:
        """Return a candidate whose step has `value` under `key`. Raises `RejectedCandidateError` if `check` fails."""
        text = set_step_key(self.files[self.path], self.list_steps()[step_index].position, key, value)
        if text is None:
            raise RejectedCandidateError("the step cannot be located in the file")
        files = {**self.files, self.path: text}
        if examples_text is not None:
            files[self.get_examples_path(step_index)] = examples_text
        sources = SourceCache()
        sources.texts.update(files)
        linked_program, report = link_and_check(self.path, sources)
        if linked_program is None or report.has_errors:
            message = next(diagnostic.message for diagnostic in report.diagnostics if diagnostic.severity == "error")
            raise RejectedCandidateError(f"`check` fails: {message}")
        return Candidate(linked_program, self.path, files)

    async def find_failing_test(self, config: TestConfig) -> str | None:
        """Return the name of the first failing case of `verifies`. Cases with `real` calls are not run."""
        for case in self.linked_program.program.machine.cases:
            if not case.real_names and (await run_test_case(self.linked_program, case, config)).failures:
                return case.name
        return None
