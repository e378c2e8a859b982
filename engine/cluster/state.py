"""What a `WorkflowState` says about its run."""

from functools import lru_cache

import msgspec
from msgspec.structs import replace

from engine.cluster.messages import WorkflowState
from engine.execution.snapshot import load_snapshot
from engine.ledger.history import RunHistory
from engine.ledger.store import RunMetadata
from engine.runtime.program import LinkedProgram
from engine.runtime.tool import Tool
from engine.tools.linker import load_standard_tool


def build_run_metadata(run_id: str, state: WorkflowState, history: RunHistory) -> RunMetadata:
    """Return the row that the local store would have for the run. `history` holds the records of `state`."""
    config = history.configs[-1]
    return RunMetadata(
        run_id=run_id,
        machine=load_snapshot_program(config.file, state.snapshot).program.machine.name,
        status=history.end_record.status if history.end_record else "running",
        started=history.records[0].timestamp,
        updated=history.records[-1].timestamp,
        seconds=history.seconds,
        usage=history.usage,
        session=config.session,
    )


@lru_cache(maxsize=64)
def load_snapshot_program(file: str, snapshot: bytes) -> LinkedProgram:
    """Load the program without user code. Standard tools keep their metadata, which says which calls are idempotent."""
    linked_program = load_snapshot(file, msgspec.json.decode(snapshot)["value"], with_code=False)
    for program in linked_program.program.list_reachable_programs():
        for reference, tool in program.callees.items():
            if reference.startswith("std/") and isinstance(tool, Tool):
                program.callees[reference] = replace(tool, metadata=load_standard_tool(tool.name).metadata)
    return linked_program
