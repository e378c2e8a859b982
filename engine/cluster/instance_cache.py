"""Keeping a slow workflow's progress when its workflow task times out.

Temporal discards a workflow task that exceeds its timeout, and the SDK then evicts the workflow and replays it from the
start. A run whose pure steps take longer than the timeout, live or in a replay, would never finish. So the worker keeps
such an instance with the completion of each of its activations, and answers the retry from them without computing.
"""

import threading
import time
from hashlib import sha256
from typing import Any, NamedTuple

from temporalio import workflow
from temporalio.bridge.proto.workflow_activation import WorkflowActivation
from temporalio.bridge.proto.workflow_completion import Success, WorkflowActivationCompletion
from temporalio.worker import UnsandboxedWorkflowRunner, WorkflowInstance, WorkflowInstanceDetails

MIN_RETAINED_SECONDS = 3  # a faster workflow is replayed
_MAX_RETAINED_INSTANCES = 16


class _ActivationRecord(NamedTuple):
    jobs_hash: bytes
    completion: bytes


class _RetainedInstance(NamedTuple):
    instance: WorkflowInstance
    records: list[_ActivationRecord]
    seconds: float
    eviction: WorkflowActivation  # withheld from `instance`

    def discard(self) -> None:
        self.instance.activate(self.eviction)


class CachingWorkflowRunner(UnsandboxedWorkflowRunner):
    """Creates workflow instances that outlive their eviction if they were slow to compute."""

    def __init__(self) -> None:
        self._retained: dict[str, _RetainedInstance] = {}  # by execution id, oldest first
        self._lock = threading.Lock()  # activations run on a thread pool

    def create_instance(self, det: WorkflowInstanceDetails) -> WorkflowInstance:
        with self._lock:
            retained = self._retained.pop(det.info.run_id, None)
        return _CachingInstance(super().create_instance(det), retained, self)

    def retain_instance(self, retained: _RetainedInstance) -> None:
        """Keep `retained` for the next instance of its execution, and discard the oldest one beyond the limit."""
        with self._lock:
            self._retained[retained.eviction.run_id] = retained
            is_full = len(self._retained) > _MAX_RETAINED_INSTANCES
            oldest = self._retained.pop(next(iter(self._retained))) if is_full else None
        if oldest:
            oldest.discard()


class _CachingInstance(WorkflowInstance):
    """Answers activations from `retained` while they match its records, and then continues with its instance."""

    def __init__(
        self, instance: WorkflowInstance, retained: _RetainedInstance | None, runner: CachingWorkflowRunner
    ) -> None:
        self._instance = instance
        self._retained = retained
        self._runner = runner
        self._matched_activations: list[WorkflowActivation] = []
        self._records: list[_ActivationRecord] = []
        self._seconds = 0.0
        self._has_failed = False

    def activate(self, act: WorkflowActivation) -> WorkflowActivationCompletion:
        job_types = {job.WhichOneof("variant") for job in act.jobs}
        if "remove_from_cache" in job_types:
            return self._evict_instance(act)
        if job_types == {"query_workflow"}:  # a query changes no state
            return (self._retained.instance if self._retained else self._instance).activate(act)
        if retained := self._retained:
            record = retained.records[len(self._matched_activations)]
            if record.jobs_hash == _hash_jobs(act):
                self._record_match(act, retained)
                return WorkflowActivationCompletion.FromString(record.completion)
            self._retained = None
            retained.discard()
            while self._matched_activations:
                self._execute_activation(self._matched_activations.pop(0))
        return self._execute_activation(act)

    def get_serialization_context(self, command_info: Any) -> Any:
        return self._instance.get_serialization_context(command_info)

    def get_external_store_context(self, command_info: Any) -> Any:
        return self._instance.get_external_store_context(command_info)

    def get_info(self) -> workflow.Info:
        return self._instance.get_info()

    def _record_match(self, activation: WorkflowActivation, retained: _RetainedInstance) -> None:
        self._matched_activations.append(activation)
        if len(self._matched_activations) == len(retained.records):
            self._instance = retained.instance
            self._records = retained.records
            self._seconds = retained.seconds
            self._retained = None
            self._matched_activations.clear()

    def _execute_activation(self, activation: WorkflowActivation) -> WorkflowActivationCompletion:
        start_time = time.monotonic()
        completion = self._instance.activate(activation)
        self._seconds += time.monotonic() - start_time
        self._has_failed |= completion.HasField("failed")
        self._records.append(_ActivationRecord(_hash_jobs(activation), completion.SerializeToString()))
        return completion

    def _evict_instance(self, eviction: WorkflowActivation) -> WorkflowActivationCompletion:
        if self._retained:
            self._runner.retain_instance(self._retained)
        elif self._seconds >= MIN_RETAINED_SECONDS and not self._has_failed:
            self._runner.retain_instance(_RetainedInstance(self._instance, self._records, self._seconds, eviction))
        else:
            return self._instance.activate(eviction)
        return WorkflowActivationCompletion(successful=Success())


def _hash_jobs(activation: WorkflowActivation) -> bytes:
    """The activation's timestamp is excluded, because each attempt of a workflow task has its own."""
    digest = sha256()
    for job in activation.jobs:
        digest.update(job.SerializeToString(deterministic=True))
    return digest.digest()
