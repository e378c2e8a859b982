"""Activities that need no Temporal server."""

import asyncio
from unittest import mock

from temporalio.testing import ActivityEnvironment

from engine.cluster.activities import WorkerActivities
from engine.cluster.messages import CallToolJob, JobContext, MachineReference, PrepareJob
from engine.cluster.payloads import Offloadable
from engine.execution import snapshot
from engine.execution.loader import load_machine
from support.machines import write_test_file


def test_tool_call_reuses_the_snapshot_from_the_prepare_job(monkeypatch, tmp_path):
    monkeypatch.setenv("GATEWAY", "key-0123456789")
    file = write_test_file("""
        models: {other: {name: "openai:m", api_key_env: GATEWAY}}
        steps: [{call: std/calculate, with: {expression: "1"}}]
    """).resolve()
    compute_digest = mock.Mock(wraps=snapshot.compute_digest)
    monkeypatch.setattr(snapshot, "compute_digest", compute_digest)
    activities = WorkerActivities([file])

    def execute_job(job):
        result = asyncio.run(ActivityEnvironment().run(activities.execute_job, job))
        return (result.value if isinstance(result, Offloadable) else result).value

    reference = MachineReference.from_program(load_machine(file).require_program())
    config = execute_job(PrepareJob(reference, None, {}, None, [])).config
    context = JobContext(
        config.file, config.snapshot_hash, config.workspace, str(tmp_path), [], ["GATEWAY"], "0123456789abcdef"
    )
    job = CallToolJob(context, config.file, "std/calculate", "calculate", {"expression": "6 * 7"}, {}, [])
    assert (execute_job(job), compute_digest.call_count) == ({"result": 42}, 1)
