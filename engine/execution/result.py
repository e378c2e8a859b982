"""The result of a run that finished or paused."""

from collections.abc import Sequence

from engine.language.errors import EngineError
from engine.language.values import Json
from engine.ledger.records import RunStatus
from engine.runtime.model import Usage
from engine.runtime.pauses import Request

_MAX_PROMPTS_IN_MESSAGE = 3


class Result:
    """A run whose `status` is `done`, or `paused` until its `requests` are answered."""

    def __init__(self, run_id: str, usage: Usage, output: Json = None, requests: Sequence[Request] = ()) -> None:
        self.run_id = run_id
        self.usage = usage
        self.requests = list(requests)
        self.status: RunStatus = "paused" if requests else "done"
        self._output = output

    @property
    def output(self) -> Json:
        """The machine's output. Raises `EngineError` if the run is paused, which must not look like a null output."""
        if self.requests:
            prompts = "; ".join(request.prompt for request in self.requests[:_MAX_PROMPTS_IN_MESSAGE])
            error = EngineError("permission", f"run {self.run_id} is paused ({prompts}); reply with `engine.resume`")
            error.run_id = self.run_id
            raise error
        return self._output

    def __repr__(self) -> str:
        detail = f"requests={self.requests!r}" if self.requests else f"output={self._output!r}"
        return f"Result(run_id={self.run_id!r}, status={self.status!r}, {detail})"
