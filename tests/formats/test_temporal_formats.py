"""Workflow histories recorded with release 0.2.0 still replay, with the same payloads. No Temporal server is needed.

The files in `temporal/` come from a real server, with host names and directories replaced. Never regenerate them.
"""

import asyncio
import copy
import json
from pathlib import Path

import pytest
from temporalio import activity, workflow
from temporalio.client import WorkflowHistory
from temporalio.exceptions import ApplicationError
from temporalio.worker import Interceptor, Replayer, WorkflowInboundInterceptor, WorkflowOutboundInterceptor

from engine.cluster.activities import WorkerActivities
from engine.cluster.payloads import DATA_CONVERTER
from engine.cluster.workflow import RunWorkflow

DIRECTORY = Path(__file__).parent / "temporal"
RUN_IDS = {"paused_and_resumed": "paused", "failed": "failed", "resumed_after_failure": "failed", "long_loop": "loop"}
QUERIES = json.loads((DIRECTORY / "queries.json").read_text())
PAYLOADS = DATA_CONVERTER.payload_converter


class ReplayRecorder(Interceptor):
    """Records what the `Replayer` does not compare: activity inputs, the result, and the results of `queries`."""

    def __init__(self, queries):
        self.queries = queries
        self.activities = []
        self.results = []
        self.query_results = []

    def workflow_interceptor_class(self, _):
        recorder = self

        class Outbound(WorkflowOutboundInterceptor):
            def start_activity(self, call):
                recorder.activities.append((call.activity, to_json_values(call.args)))
                return super().start_activity(call)

        class Inbound(WorkflowInboundInterceptor):
            def init(self, outbound):
                super().init(Outbound(outbound))

            async def execute_workflow(self, call):
                try:
                    result = await super().execute_workflow(call)
                except ApplicationError as error:
                    recorder.results = to_json_values(error.details)
                    raise
                recorder.results = to_json_values([result])
                recorder.query_results = to_json_values([run_query(query) for query in recorder.queries])
                return result

        return Inbound


def decode_payloads(payloads):
    return [json.loads(payload.data or b"null") for payload in payloads]


def to_json_values(values):
    return decode_payloads(PAYLOADS.to_payloads(values))


def get_workflow_definition():
    return workflow._Definition.must_from_class(RunWorkflow)


def get_activity_definitions():
    definitions = [activity._Definition.from_callable(member) for member in vars(WorkerActivities).values()]
    return {definition.name: definition for definition in definitions if definition}


def run_query(query):
    argument_types = get_workflow_definition().queries[query["name"]].arg_types
    arguments = PAYLOADS.from_payloads(PAYLOADS.to_payloads(query["arguments"]), argument_types)
    return workflow.get_query_handler(query["name"])(*arguments)


def load_history(name):
    return WorkflowHistory.from_json(RUN_IDS[name], (DIRECTORY / f"{name}.json").read_text())


def get_scheduled_activities(history):
    field = "activity_task_scheduled_event_attributes"
    return [getattr(event, field) for event in history.events if event.HasField(field)]


def get_result_payloads(history):
    event = history.events[-1]
    if event.HasField("workflow_execution_failed_event_attributes"):
        return event.workflow_execution_failed_event_attributes.failure.application_failure_info.details.payloads
    return event.workflow_execution_completed_event_attributes.result.payloads


def replay_history(history, queries=()):
    recorder = ReplayRecorder(queries)
    # `debug_mode` turns off the deadlock detector, which a loaded computer would trigger.
    replayer = Replayer(
        workflows=[RunWorkflow], data_converter=DATA_CONVERTER, interceptors=[recorder], debug_mode=True
    )
    asyncio.run(replayer.replay_workflow(history))
    return recorder


@pytest.mark.parametrize("name", RUN_IDS)
def test_history_replays_with_the_same_activity_inputs_and_result(name):
    history = load_history(name)
    recorder = replay_history(history)
    assert recorder.activities == [
        (scheduled.activity_type.name, decode_payloads(scheduled.input.payloads))
        for scheduled in get_scheduled_activities(history)
    ]
    assert recorder.results == decode_payloads(get_result_payloads(history))


def test_paused_history_with_timeouts_sleeps_and_a_reply_to_a_request_id_replays():
    history = WorkflowHistory.from_json("timers", (DIRECTORY / "paused_with_timers.json").read_text())
    assert len(replay_history(history).activities) == len(get_scheduled_activities(history))


def test_query_results_are_unchanged():
    recorder = replay_history(load_history("paused_and_resumed"), QUERIES)
    expected = copy.deepcopy([query["result"] for query in QUERIES])
    events = [event for result in expected if isinstance(result, dict) for event in result.get("events", ())]
    for request in (request for event in events for request in event.get("requests", ())):
        request |= {"deadline": None, "signal": None}  # added after 0.2.0
    assert recorder.query_results == expected


def test_worker_decodes_every_recorded_activity_input():
    definitions = get_activity_definitions()
    activity_names = set()
    job_tags = set()
    for name in RUN_IDS:
        for scheduled in get_scheduled_activities(load_history(name)):
            activity_name = scheduled.activity_type.name
            arguments = PAYLOADS.from_payloads(scheduled.input.payloads, definitions[activity_name].arg_types)
            expected = decode_payloads(scheduled.input.payloads)
            assert to_json_values(arguments) == expected
            activity_names.add(activity_name)
            if activity_name == "perform":
                job_tags.add(expected[0]["type"])
    assert activity_names == {"perform", "carry", "breathe"}
    assert job_tags == {"Prepare", "Ask", "Call", "Browse", "Parked"}


def test_registered_names_are_unchanged():
    definition = get_workflow_definition()
    assert definition.name == "engine"
    assert set(definition.signals) >= {"resume"}
    assert set(definition.queries) >= {"news", "file", "masked", "page"}
    assert set(get_activity_definitions()) == {"perform", "carry", "breathe"}
