"""Renders a run's events as progress output."""

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from msgspec import Struct

from engine.cli.terminal.formatting import format_usage
from engine.cli.terminal.screen import PlainScreen
from engine.cli.terminal.stream_parser import THOUGHT_STYLE, ResponseStreamParser, StyledText
from engine.language.text import truncate
from engine.language.values import Json, to_json, to_text
from engine.runtime.address import (
    ROOT_ADDRESS,
    get_ask_address,
    get_iteration_indexes,
    is_within,
    strip_attempt_numbers,
)
from engine.runtime.agent import prompts
from engine.runtime.events import (
    Event,
    ModelAnswered,
    ModelCalled,
    Notice,
    Observation,
    ReasoningDelta,
    RunFinished,
    RunStarted,
    StepFinished,
    TextDelta,
    ToolCalled,
    ToolProgress,
)
from engine.runtime.model import Usage

_STATUS_LABELS = frozendict(
    done="done in",
    failed="failed after",
    paused="paused after",
    interrupted="interrupted after",
    cancelled="cancelled after",
)
_MAX_LINE_LENGTH = 200
_MAX_CALL_PREFIX_LENGTH = 60
_MAX_PROGRESS_LINES = 10  # per event, so that a burst of output does not flood the terminal


class _OutputBlock(Struct):
    """Contiguous output. The first block in the queue is streamed, and the others are buffered."""

    heading: str | None
    fragments: list[StyledText]
    indent: int = 0
    is_open: bool = False
    is_started: bool = False


class _ModelTurn(Struct):
    model: str
    parser: ResponseStreamParser
    is_compaction: bool  # the response is a summary for compaction, not an answer
    block: _OutputBlock | None = None


class ProgressReporter:
    """An event listener that writes to `screen`. With `show_headings`, output is grouped under step names."""

    def __init__(self, screen: PlainScreen, show_headings: bool = True) -> None:
        self.last_answer = ""
        self._screen = screen
        self._show_headings = show_headings
        self._current_heading: str | None = None
        self._blocks: deque[_OutputBlock] = deque()
        self._turns: dict[str, _ModelTurn] = {}  # by `_get_turn_key`
        self._running_calls: dict[str, str] = {}  # formatted tool calls, by address
        self._last_call_address: str | None = None  # reset by any later output
        self._call_usages: list[Usage] = []
        self._is_suspended = False

    def __call__(self, event: Event) -> None:
        match event:
            case TextDelta() | ReasoningDelta():
                self._handle_delta(event)
            case ModelCalled():
                self._handle_model_called(event)
            case ModelAnswered():
                self._handle_model_answered(event)
            case ToolCalled():
                self._handle_tool_called(event)
            case ToolProgress():
                self._handle_tool_progress(event)
            case Observation():
                self._handle_observation(event)
            case Notice():
                self._handle_notice(event)
            case StepFinished():
                self._discard_unfinished(event.address)
            case RunStarted():  # only the total of the calls before a resume is known, so it represents each of them
                self._call_usages = [event.spent] * event.spent.model_calls
            case RunFinished():
                self._discard_unfinished(ROOT_ADDRESS)
                self._blocks.append(_OutputBlock(None, [("dim", _format_summary(event, self._call_usages))]))
        self._flush_blocks()

    @contextmanager
    def suspend_output(self) -> Iterator[None]:
        """Release the screen for a prompt, and buffer the output of concurrent branches until the context exits."""
        self._is_suspended = True
        self._screen.set_spinner_label(None)
        self._screen.end_line()
        try:
            yield
        finally:
            self._is_suspended = False
            self._flush_blocks()

    def _handle_model_called(self, event: ModelCalled) -> None:
        self._end_turn(_get_turn_key(event))  # a failed attempt emits no further events
        is_compaction = event.request.system == prompts.SUMMARISE
        self._turns[_get_turn_key(event)] = _ModelTurn(
            event.request.model.name or "model", ResponseStreamParser(event.protocol), is_compaction
        )

    def _handle_delta(self, event: TextDelta | ReasoningDelta) -> None:
        if turn := self._turns.get(_get_turn_key(event)):
            feed_chunk = turn.parser.feed_text if isinstance(event, TextDelta) else turn.parser.feed_reasoning
            self._append_fragments(turn, event, feed_chunk(event.text))

    def _handle_model_answered(self, event: ModelAnswered) -> None:
        self._call_usages.append(event.usage)
        if turn := self._turns.get(_get_turn_key(event)):
            self._append_fragments(turn, event, turn.parser.finish_response(event.message))
            self.last_answer = "".join(turn.parser.answer_parts)
            self._end_turn(_get_turn_key(event))

    def _append_fragments(self, turn: _ModelTurn, event: Event, fragments: Iterable[StyledText]) -> None:
        for style, text in fragments:
            turn.block = turn.block or self._enqueue_block(event, [], is_open=True)
            turn.block.fragments.append((THOUGHT_STYLE if turn.is_compaction else style, text))

    def _handle_tool_called(self, event: ToolCalled) -> None:
        call = self._fit_to_line(f"{event.tool}({_format_arguments(event.arguments)})")
        self._running_calls[event.address] = call
        self._enqueue_block(event, [("cyan", f"→ {call}")], indent=2)
        self._last_call_address = event.address

    def _handle_tool_progress(self, event: ToolProgress) -> None:
        lines = [line for line in event.text.splitlines() if line.strip()]
        if len(lines) > _MAX_PROGRESS_LINES:
            lines[: 1 - _MAX_PROGRESS_LINES] = [f"… {len(lines) + 1 - _MAX_PROGRESS_LINES:,} lines"]
        follows_call = self._last_call_address == event.address
        prefix = "" if follows_call else f"{event.tool}: "
        for line in lines:
            self._enqueue_block(event, [("dim", f"  │ {truncate(prefix + line, _MAX_LINE_LENGTH)}")], indent=4)
        if follows_call:
            self._last_call_address = event.address

    def _handle_observation(self, event: Observation) -> None:
        call = self._running_calls.pop(event.address, event.tool)
        call_prefix = "" if self._last_call_address == event.address else f"{truncate(call, _MAX_CALL_PREFIX_LENGTH)}: "
        symbol, summary = ("✗", event.error["message"]) if event.error else ("←", _summarize_output(event.output))
        self._enqueue_block(event, [("yellow", f"  {symbol} {self._fit_to_line(call_prefix + summary)}")], indent=4)

    def _handle_notice(self, event: Notice) -> None:
        suffix = ""
        if event.restart and (turn := self._turns.get(_get_turn_key(event))):
            if turn.block:
                suffix = " (the response above is discarded)" if turn.block.is_started else ""
                turn.block.fragments.clear()
                turn.block.is_open = False
            turn.parser = ResponseStreamParser(turn.parser.protocol)
            turn.block = None
        self._enqueue_block(event, [("magenta", f"warning: {event.message}{suffix}")], indent=2)

    def _discard_unfinished(self, address: str) -> None:
        """Discard the calls inside the step at `address`, because failed and cancelled calls emit no event."""
        step_key = strip_attempt_numbers(address)
        for turn_key in [key for key in self._turns if is_within(key, step_key)]:
            self._end_turn(turn_key)
        self._running_calls = {
            call_address: call
            for call_address, call in self._running_calls.items()
            if not is_within(call_address, address)
        }

    def _end_turn(self, turn_key: str) -> None:
        if (turn := self._turns.pop(turn_key, None)) and turn.block:
            turn.block.is_open = False

    def _enqueue_block(
        self, event: Event, fragments: list[StyledText], indent: int = 0, is_open: bool = False
    ) -> _OutputBlock:
        block = _OutputBlock(_format_heading(event) if self._show_headings else None, fragments, indent, is_open)
        self._blocks.append(block)
        self._last_call_address = None
        return block

    def _flush_blocks(self) -> None:
        if self._is_suspended:
            return
        while self._blocks:
            self._write_block(self._blocks[0])
            if self._blocks[0].is_open:
                break
            self._blocks.popleft()
            self._screen.end_line()
        self._screen.set_spinner_label(self._format_spinner_label())

    def _write_block(self, block: _OutputBlock) -> None:
        if block.fragments and block.heading not in (None, self._current_heading):
            self._current_heading = block.heading
            self._screen.write_text(f"{block.heading}\n", "bold")
        for style, text in block.fragments:
            self._screen.write_text(text, style, block.indent)
            block.is_started = True
        block.fragments.clear()

    def _format_spinner_label(self) -> str | None:
        if not (count := len(self._turns) + len(self._running_calls)):
            return None
        name = next(iter(self._turns.values())).model if self._turns else next(iter(self._running_calls.values()))
        return name.partition("(")[0] + (f" and {count - 1:,} more" if count > 1 else "")

    def _fit_to_line(self, text: str) -> str:
        """Collapse the whitespace in `text`, and truncate it to about two terminal rows."""
        max_length = min(_MAX_LINE_LENGTH, self._screen.width * 3 // 2)
        return truncate(" ".join(text[: max_length * 10].split()), max_length)


def _get_turn_key(event: Event) -> str:
    """Return a key that is equal for every turn and attempt of one `ask` step."""
    return strip_attempt_numbers(get_ask_address(event.address))


def _format_heading(event: Event) -> str:
    """Return the step's id, followed by the iteration indexes of its enclosing loops."""
    return (event.step or "step") + get_iteration_indexes(event.address)


def _format_arguments(arguments: Json) -> str:
    if not isinstance(arguments, dict):
        return to_text(arguments)
    return ", ".join(f"{name}={to_json(value)}" for name, value in arguments.items() if value is not None)


def _summarize_output(output: Json) -> str:
    """Format a tool's output without its empty fields. A single remaining field is printed without its name."""
    if not isinstance(output, dict):
        return to_text(output)
    non_empty = {name: value for name, value in output.items() if value not in (None, "")}
    return to_text(*non_empty.values()) if len(non_empty) == 1 else _format_arguments(non_empty) or "nothing"


def _format_summary(event: RunFinished, call_usages: list[Usage]) -> str:
    parts = [f"{_STATUS_LABELS[event.status]} {event.seconds:.1f} s"]
    if event.usage.model_calls:
        parts += format_usage(event.usage, call_usages)
    return " · ".join([*parts, f"run {event.run_id}"])
