"""A worker's MCP connections. As in a local run, each run has its own, which persist between its calls."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from temporalio.exceptions import TemporalError

from engine.cluster.connection import RunHandle
from engine.tools.mcp.pool import McpConnectionPool

IDLE_TIMEOUT_SECONDS = 600  # a pause can last for days


class McpPoolRegistry:
    """One `McpConnectionPool` per workflow execution, closed when the execution ends or the pool is idle."""

    def __init__(self) -> None:
        self._entries: dict[str | None, _PoolEntry] = {}  # by execution id

    @contextmanager
    def acquire_pool(self, handle: RunHandle) -> Iterator[McpConnectionPool]:
        """Yield the pool of the execution `handle`, creating it if necessary. It is not idle while it is held."""
        entry = self._entries.get(handle.run_id)
        if entry is None or entry.is_closing:
            entry = _PoolEntry(handle)
            self._entries[handle.run_id] = entry
            entry.close_task.add_done_callback(lambda _: self._remove_entry(handle.run_id, entry))
        entry.holder_count += 1
        try:
            yield entry.pool
        finally:
            entry.holder_count -= 1
            entry.was_used = True

    async def aclose(self) -> None:
        """Close every pool."""
        tasks = [entry.close_task for entry in self._entries.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def _remove_entry(self, execution_id: str | None, entry: _PoolEntry) -> None:
        if self._entries.get(execution_id) is entry:
            del self._entries[execution_id]


class _PoolEntry:
    def __init__(self, handle: RunHandle) -> None:
        self.pool = McpConnectionPool()
        self.holder_count = 0
        self.was_used = True  # since the last idle check
        self.is_closing = False
        self.close_task = asyncio.create_task(self._close_when_unused(handle))

    async def _close_when_unused(self, handle: RunHandle) -> None:
        """Close the pool when the execution ends, or after `IDLE_TIMEOUT_SECONDS` without use."""
        try:
            while self.holder_count or self.was_used:
                self.was_used = False
                with suppress(TimeoutError):
                    await asyncio.wait_for(handle.result(follow_runs=False), IDLE_TIMEOUT_SECONDS)
                    break
        except TemporalError:
            pass  # the execution ended without a result
        finally:
            self.is_closing = True
            await self.pool.aclose()
