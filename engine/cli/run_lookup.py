"""Opening a run from the local store or from a cluster."""

import argparse

from engine.cli import LAST_RUN_ALIAS
from engine.cli.run_options import connect_cluster
from engine.execution.options import get_data_directory
from engine.execution.stored_run import RecordedRun, StoredRun
from engine.execution.sync import run_sync
from engine.language.errors import UsageError
from engine.ledger.store import RunStore


def open_run(name: str, temporal_address: str | None) -> RecordedRun:
    """Return the run `name` from the cluster at `temporal_address`, or from the local store if that is None."""

    async def fetch_run(address: str) -> RecordedRun:
        runner = await connect_cluster(address)
        return await runner.reader.fetch_run(name)

    return StoredRun(name) if temporal_address is None else run_sync(fetch_run(temporal_address))


def resolve_last_run(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> None:
    """Replace `last` in each RUN argument of `parser` with a run id. Raises `UsageError` if there are no runs."""
    for destination in [action.dest for action in parser._actions if action.metavar == "RUN"]:
        value = getattr(arguments, destination)
        names = value if isinstance(value, list) else [value]
        if LAST_RUN_ALIAS in names:
            run_id = _find_last_run_id(getattr(arguments, "temporal", None))
            names = [run_id if name == LAST_RUN_ALIAS else name for name in names]
            setattr(arguments, destination, names if isinstance(value, list) else run_id)


def _find_last_run_id(temporal_address: str | None) -> str:
    """Return the id of the run that started last, unless a run has the id `last`."""

    async def fetch_run_ids(address: str) -> list[str]:
        runner = await connect_cluster(address)
        if await runner.get_status(LAST_RUN_ALIAS, {}):
            return [LAST_RUN_ALIAS]
        return [run.run_id for run in await runner.reader.list_runs(None, None, 1)]

    data_directory = get_data_directory({})
    run_ids = []
    if temporal_address is not None:
        run_ids = run_sync(fetch_run_ids(temporal_address))
    elif store := RunStore.open_existing(data_directory):
        run_ids = (
            [LAST_RUN_ALIAS] if store.get_run(LAST_RUN_ALIAS) else [run.run_id for run in store.list_runs(limit=1)]
        )
    if not run_ids:
        raise UsageError(f"there is no `{LAST_RUN_ALIAS}` run: {temporal_address or data_directory} holds no runs")
    return run_ids[0]
