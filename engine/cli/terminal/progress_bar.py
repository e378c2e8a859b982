"""Batch progress: a live bar on a terminal, and periodic status lines otherwise."""

import math
import re
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

lazy from rich.console import Console, RenderableType
lazy from rich.live import Live
lazy from rich.progress_bar import ProgressBar
lazy from rich.table import Table
lazy from rich.text import Text

from engine.batch.executor import Batch
from engine.batch.row_store import RowResult
from engine.cli.terminal.formatting import format_cost
from engine.cli.terminal.output import escape_control_characters, format_count, print_message, supports_ansi
from engine.language.errors import EngineError
from engine.runtime.events import Event, Notice

_MAX_DISTINCT_MESSAGES = 10  # for errors and for warnings; the results file has every row's error
_STATUS_INTERVAL_SECONDS = 10


def format_row_error(result: RowResult) -> str:
    """Return the row number and the error of a failed row."""
    error = result.error
    return f"row {result.row}: {EngineError(error['kind'], error['message'], step=error['step'])}"


class BatchProgressBar:
    """Prints the progress, errors and warnings of `batch` to standard error, unless `quiet` is set."""

    def __init__(self, batch: Batch, quiet: bool, title: str = "", previous: BatchProgressBar | None = None) -> None:
        """`title` precedes the status. The messages that `previous` has printed are not repeated."""
        self._title = title
        self._batch = batch
        self._quiet = quiet
        self._printed_by_style: defaultdict[str, set[str]] = (
            previous._printed_by_style if previous else defaultdict(set)
        )
        self._next_status_time = time.monotonic() + _STATUS_INTERVAL_SECONDS

    @contextmanager
    def show_bar(self) -> Iterator[None]:
        """Display the live bar in place of status lines, if the terminal supports it."""
        if self._quiet or not supports_ansi(sys.stderr):
            yield
            return
        self._next_status_time = math.inf
        with Live(console=Console(stderr=True), get_renderable=self._render_bar, transient=True):
            yield

    def handle_row_result(self, result: RowResult) -> None:
        """Print the row's error, if any, and a status line if one is due."""
        if result.error:
            self._print_deduplicated(format_row_error(result), "red")
        if not self._quiet and time.monotonic() > self._next_status_time:
            self._next_status_time = time.monotonic() + _STATUS_INTERVAL_SECONDS
            print_message(self.format_status())

    def handle_event(self, _run_id: str, event: Event) -> None:
        """Print `event` if it is a warning."""
        if isinstance(event, Notice):
            self._print_deduplicated(f"warning: {event.message}", "magenta")

    def format_status(self) -> str:
        """Return the row counts, token count and cost so far."""
        counts = self._batch.status_counts
        usage = self._batch.usage
        total = format_count(self._batch.row_count, "row")
        parts = [f"{counts['done']:,} of {total} done", f"{counts['failed']:,} failed"]
        if counts["paused"]:
            parts.append(f"{counts['paused']:,} paused")
        if usage.tokens is not None:
            parts.append(format_count(usage.tokens, "token"))
        if usage.model_calls:
            parts.append("cost unknown" if usage.cost is None else format_cost(usage.cost))
        if usage.cache_hits:
            parts.append(f"{usage.cache_hits:,} cached")
        return " · ".join(filter(None, [self._title, *parts]))

    def _render_bar(self) -> RenderableType:
        finished_count = sum(tuple(self._batch.status_counts.values()))  # copied, because this runs in Rich's thread
        grid = Table.grid(padding=(0, 1))
        grid.add_row(
            ProgressBar(self._batch.row_count, finished_count, width=20),
            Text(escape_control_characters(self.format_status())),
        )
        return grid

    def _print_deduplicated(self, message: str, style: str) -> None:
        """Print `message` unless an earlier one differed from it only in numbers."""
        printed = self._printed_by_style[style]
        if self._quiet or len(printed) >= _MAX_DISTINCT_MESSAGES:
            return
        if (key := re.sub(r"[\d.]+", "", message)) not in printed:
            printed.add(key)
            print_message(message, style)
