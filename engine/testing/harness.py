"""Execution of a machine in a temporary workspace with dummy secrets, shared by tests and fuzzing."""

from collections.abc import AsyncIterator, Collection, Iterator, Mapping
from contextlib import aclosing, asynccontextmanager, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from msgspec import Struct

from engine.execution.preflight import get_shared_providers
from engine.language.errors import EngineError
from engine.language.nodes import Budget, Capability, Located, ModelSpec
from engine.language.values import Json
from engine.runtime.abandoned_calls import AbandonedCallHandler
from engine.runtime.budget import DEFAULT_BUDGET, BudgetTracker, merge_budgets
from engine.runtime.conversations import InMemorySession
from engine.runtime.effects import EffectHandler
from engine.runtime.inputs import resolve_inputs
from engine.runtime.interpreter import interpret_program
from engine.runtime.live_handler import LiveHandler
from engine.runtime.model_resolver import ModelResolver
from engine.runtime.observer import CoverageRecorder
from engine.runtime.program import LinkedProgram
from engine.runtime.redaction.redactor import Redactor
from engine.runtime.scope import MachineFrame, RunContext
from engine.testing.errors import TestFailureError
from engine.tools.mcp.pool import McpConnectionPool

# A regular file, so that nothing can exist or be created under it.
_UNUSABLE_DIRECTORY = Path(__file__).resolve()
# A run that calls no real model must not depend on the developer's ENGINE_MODEL.
OFFLINE_MODEL_RESOLVER = ModelResolver(ModelSpec("local"), placeholder_model="local")


class HarnessResult(Struct, frozen=True):
    """The result of one run: its resolved inputs, and its output or error."""

    inputs: Json
    output: Json = None
    error: EngineError | None = None
    step_count: int = 0


class TestHarness(Struct, frozen=True):
    """Runs `linked_program` without a ledger."""

    linked_program: LinkedProgram
    model_resolver: ModelResolver = OFFLINE_MODEL_RESOLVER
    allowed_capabilities: Collection[Capability] = ()
    budget_override: Budget | None = None
    coverage_recorder: CoverageRecorder | None = None
    deps: object = None

    @asynccontextmanager
    async def create_environment(self, files: Mapping[str, Located[str]] | None) -> AsyncIterator[LiveHandler]:
        """Yield a live handler whose temporary workspace contains `files`.

        If `files` is None no directory is created, since removing one is slow. Raises `TestFailureError` if a file
        cannot be written.
        """
        providers = await get_shared_providers()
        with _create_directories(files) as (workspace, data_directory):
            async with aclosing(McpConnectionPool()) as mcp_client:
                yield LiveHandler(
                    providers,
                    workspace,
                    data_directory,
                    self.linked_program.source_files,
                    self._create_redactor(),
                    mcp_client=mcp_client,
                    session=InMemorySession(),
                    use_embeddings=False,  # a test is offline, and its result does not depend on an extra
                    deps=self.deps,
                )

    async def run_machine(self, handler: EffectHandler, inputs: Json) -> HarnessResult:
        """Run the machine once with `handler`. An `EngineError` is returned in the result, not raised."""
        program = self.linked_program.program
        context = RunContext(
            AbandonedCallHandler(handler), self._create_redactor(), {}, coverage_recorder=self.coverage_recorder
        )
        tracker = BudgetTracker(merge_budgets(DEFAULT_BUDGET, program.machine.budget, self.budget_override))
        try:
            inputs = resolve_inputs(program, inputs, {})
            frame = MachineFrame.create_root(context, program, self.model_resolver, self.allowed_capabilities)
            output = await interpret_program(frame, inputs, tracker)
        except EngineError as error:
            return HarnessResult(inputs, None, error, tracker.step_count)
        return HarnessResult(inputs, context.redactor.redact(output), None, tracker.step_count)

    def _create_redactor(self) -> Redactor:
        return Redactor({name: f"dummy-{name}" for name in self.linked_program.secret_names})


@contextmanager
def _create_directories(files: Mapping[str, Located[str]] | None) -> Iterator[tuple[Path, Path]]:
    """Yield a temporary workspace that contains `files`, and a path for the data directory."""
    if files is None:
        yield _UNUSABLE_DIRECTORY, _UNUSABLE_DIRECTORY / "home"
        return
    with TemporaryDirectory(prefix="engine-test-", ignore_cleanup_errors=True) as directory:
        workspace = Path(directory).resolve() / "workspace"
        workspace.mkdir()
        for name, content in files.items():
            try:
                if not (path := (workspace / name).resolve()).is_relative_to(workspace):
                    raise ValueError("it is outside the test's workspace")
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content.value.encode())
            except (OSError, ValueError) as error:
                reason = getattr(error, "strerror", error)
                raise TestFailureError(content.position, f"cannot write the file `{name}`: {reason}") from None
        yield workspace, workspace.with_name("home")
