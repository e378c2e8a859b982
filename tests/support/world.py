"""A tool that appends to a trace file in the workspace, for tests of which calls ran and how often."""

import asyncio
import os
from pathlib import Path

import pytest

import engine
from support.machines import load_test_machine


def read_trace():
    return Path("trace").read_text().split() if Path("trace").exists() else []


def load_traced_machine(text):
    """Load the machine `text`, in which `@name` refers to a tool of this module."""
    return load_test_machine(text.replace("@", "support.world:"))


async def act(name: str, unless: str = "", hang_unless: str = "", after: str = ""):
    """Trace `name` once `after` is traced. Fail if the file `unless` is missing, or hang if `hang_unless` is."""
    while after and after not in read_trace():
        await asyncio.sleep(0.001)
    descriptor = os.open("trace", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    os.write(descriptor, f"{name}\n".encode())
    os.close(descriptor)
    if unless and not Path(unless).exists():
        raise OSError(f"no {unless}")
    if hang_unless and not Path(hang_unless).exists():
        await asyncio.Event().wait()
    await asyncio.sleep(0)
    return {"name": name}


def run_until_interrupted(machine, trace_entry, inputs=None, **options):
    """Start a run, cancel it as Ctrl-C does once `trace_entry` is in the trace, and return its id."""

    async def run_and_cancel():
        task = asyncio.create_task(machine.arun(inputs, run_id="run", **options))
        while trace_entry not in read_trace() and not task.done():
            await asyncio.sleep(0.001)
        assert task.cancel()
        await asyncio.wait([task])

    asyncio.run(run_and_cancel())
    return "run"


def run_expecting_error(machine, inputs=None, **options):
    """Run `machine`, assert that it fails, and return the error."""
    with pytest.raises(engine.EngineError) as exc_info:
        asyncio.run(machine.arun(inputs, **options))  # on one loop, concurrent calls of `act` have a fixed order
    return exc_info.value
