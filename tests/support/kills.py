"""Simulating a kill at a chosen write to the ledger."""

import asyncio
import itertools
from unittest import mock

import engine
from engine.ledger.journal import Journal


def get_output_or_error(start_run):
    try:
        return start_run().output
    except engine.UsageError:
        raise
    except engine.EngineError as error:
        return error.to_json()


def kill_before_write(write_index, start_run):
    """Cancel all tasks instead of performing ledger write `write_index`. Return False if the run ends before it."""
    write_counter = itertools.count()
    original_write = Journal.write_record

    def write_or_cancel(journal, kind, *arguments, **fields):
        if next(write_counter) >= write_index:
            for task in asyncio.all_tasks():
                task.cancel()
            raise asyncio.CancelledError
        return original_write(journal, kind, *arguments, **fields)

    with mock.patch.object(Journal, "write_record", write_or_cancel):
        try:
            get_output_or_error(start_run)
        except asyncio.CancelledError:
            return True
    return False
