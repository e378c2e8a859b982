"""The root of the exception tree, and the errors that every package shares.

BaseError                   internal errors derive from it directly, so `on_error` never catches them
├── ControlFlowSignal       unwinds the stack, and reports no failure
└── EngineError             a failed step or run
    ├── RunStoppedError
    └── UsageError
        └── InvalidMachine
"""

from typing import Literal, get_args

from engine.language.diagnostics import Diagnostic, Position
from engine.language.values import Json

# Not a `type` statement: `get_args` of such an alias is empty.
ErrorKind = Literal[
    "input", "output", "expression", "model", "tool", "permission", "timeout", "limit", "failed", "budget"
]
ERROR_KINDS: tuple[ErrorKind, ...] = get_args(ErrorKind)


class BaseError(Exception):
    """The base class of the project's exceptions."""


class ControlFlowSignal(BaseError):
    """The base class of exceptions that transfer control, such as a `return` step or the suspension of a run."""


class EngineError(BaseError):
    """The error of a failed run, or of a failed step as `on_error` receives it.

    `step` and `position` are set as the error propagates out of the step that raised it. `cause_address` is the address
    of the effect whose result caused the error; a resumed run executes that effect again.
    """

    def __init__(
        self,
        kind: ErrorKind,
        message: str,
        *,
        step: str | None = None,
        output: Json = None,
        position: Position | None = None,
        cause_address: str | None = None,
    ) -> None:
        super().__init__(kind, message)
        self.kind = kind
        self.message = message
        self.step = step
        self.output = output
        self.position = position
        self.run_id: str | None = None
        self.cluster_address: str | None = None  # of the Temporal server, for a run that is in no local store
        self.cause_addresses = [cause_address] if cause_address else []

    def __str__(self) -> str:
        if self.kind == "failed":
            subject = f"step `{self.step}`" if self.step else "machine"
            return f"{subject} failed: {self.message}"
        location = f" in step `{self.step}`" if self.step else ""
        return f"{self.kind} error{location}: {self.message}"

    def to_json(self) -> dict[str, Json]:
        """Return `{kind, message, step}`, plus `output` if there is one."""
        error = {"kind": self.kind, "message": self.message, "step": self.step}
        return error if self.output is None else error | {"output": self.output}


class RunStoppedError(EngineError):
    """An error that `on_error` cannot catch, such as the exhaustion of the run's own budget."""


class UsageError(EngineError):
    """Invalid arguments, input or configuration, detected before any step was executed."""

    def __init__(self, message: str) -> None:
        super().__init__("input", message)

    def __str__(self) -> str:
        return self.message


class InvalidMachine(UsageError):
    """A machine that `check` rejects. `diagnostics` lists the reasons."""

    def __init__(self, diagnostics: list[Diagnostic]) -> None:
        super().__init__("\n".join(f"{diagnostic}\n  hint: {diagnostic.hint}" for diagnostic in diagnostics))
        self.diagnostics = diagnostics


def format_install_hint(extra: str) -> str:
    """Return the instruction for installing the optional dependency group `extra`."""
    return f'install it with `pip install ".[{extra}]"` in a clone of the project'
