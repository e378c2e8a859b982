"""A worker whose workflow writes the history of one batch row and does nothing else: python temporal_floor.py ADDRESS

`cluster_runs.py` starts it, to separate Temporal's cost from engine's.
"""

import asyncio
import os
import sys
import uuid
from datetime import timedelta

from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.worker import Worker

TIMEOUT = timedelta(minutes=1)


@activity.defn
async def echo_text(text: str) -> str:
    return text


@workflow.defn(sandboxed=False)
class FloorWorkflow:
    @workflow.run
    async def execute_row(self, text: str) -> str:
        await workflow.execute_local_activity(echo_text, text, start_to_close_timeout=TIMEOUT)
        await workflow.execute_activity(echo_text, text, start_to_close_timeout=TIMEOUT, heartbeat_timeout=TIMEOUT)
        workflow.upsert_memo({"status": "done"})
        return text * 4


def get_task_queue():
    return os.environ["ENGINE_QUEUE"] + "-floor"


async def execute_rows(address, row_count, concurrency):
    client = await Client.connect(address)
    semaphore = asyncio.Semaphore(concurrency)

    async def execute_row():
        async with semaphore:
            options = {"id": uuid.uuid4().hex, "task_queue": get_task_queue(), "memo": {"status": "running"}}
            await client.execute_workflow(FloorWorkflow.execute_row, "x" * 500, **options)

    await asyncio.gather(*(execute_row() for _ in range(row_count)))


async def run_worker(address):
    client = await Client.connect(address)
    await Worker(client, task_queue=get_task_queue(), workflows=[FloorWorkflow], activities=[echo_text]).run()


if __name__ == "__main__":
    asyncio.run(run_worker(sys.argv[1]))
