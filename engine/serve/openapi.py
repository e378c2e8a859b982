"""The OpenAPI 3.1 document of the HTTP API, with one start operation for each machine."""

from collections.abc import Collection

import msgspec
from msgspec import Struct

from engine.language.validation import Schema, unwrap_nullable
from engine.language.values import Json
from engine.language.version import VERSION
from engine.serve.catalog import MachineDescription, ServedMachine
from engine.serve.schemas import (
    ClientKey,
    ErrorBody,
    ListRunsQuery,
    ReplyBody,
    RunDetail,
    RunSummary,
    StartRunQuery,
    WaitQuery,
)

_REF_PREFIX = "#/components/schemas/"
# Generated clients depend on these schema names, so they do not follow the class names.
_SCHEMA_NAMES = frozendict(
    {
        RunDetail: "Run",
        RunSummary: "Brief",
        MachineDescription: "Description",
        ReplyBody: "Verdict",
        ErrorBody: "Refusal",
    }
)
_ERROR_DESCRIPTIONS = frozendict(
    {
        400: "The body is not JSON.",
        401: "The token is missing or invalid.",
        403: "The Host or Origin header is not allowed.",
        404: "There is no such machine or run.",
        409: "The run's status does not allow this request, or the idempotency key was used with other inputs.",
        413: "The body is too large.",
        422: "The inputs, reply, signal or query parameters are invalid.",
        429: "The limit on concurrent runs has been reached.",
        503: "The server lacks a resource, such as an API key or disk space.",
    }
)
_COMMON_ERROR_CODES = (401, 403, 503)


def build_document(machines: Collection[ServedMachine]) -> Json:
    """Return the OpenAPI document of a server that serves `machines`."""
    schemas = _build_common_schemas()
    paths = {}
    for machine in machines:
        schemas |= _build_machine_schemas(machine)
        paths[f"/machines/{machine.name}/runs"] = {"post": _build_start_operation(machine)}
    return {
        "openapi": "3.1.0",
        "info": {"title": "engine", "version": VERSION},
        "security": [{"token": []}],
        "paths": paths | _build_common_paths(),
        "components": {"schemas": schemas, "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}},
    }


def _build_start_operation(machine: ServedMachine) -> Json:
    idempotency_key = _build_idempotency_key("A repeated key returns the run that it started, and starts no other.")
    links = {
        operation_id: {"operationId": operation_id, "parameters": {"run_id": "$response.body#/run_id"}}
        for operation_id in ("read_run", "read_events", "resume_run", "cancel_run")
    }
    responses = {
        code: response | {"links": links} for code, response in _build_run_responses(f"{machine.name}.run").items()
    }
    parameters = [*_build_query_parameters(StartRunQuery), idempotency_key]
    operation = _build_operation(
        f"start_{machine.name}", f"Start {machine.name}", responses, parameters, _ERROR_DESCRIPTIONS
    )
    return operation | {"description": machine.description, "requestBody": _build_body(f"{machine.name}.inputs")}


def _build_common_paths() -> Json:
    run_id = _build_path_parameter("run_id")
    request_id = _build_path_parameter("request_id")
    last_event_id = {"name": "Last-Event-ID", "in": "header", "schema": {"type": "string"}}
    run_id_and_wait = [run_id, *_build_query_parameters(WaitQuery)]

    healthy = {"200": _build_response("The server is up.", {"type": "object"})}
    run = {"200": _build_response("The run.", _build_ref("Run"))}
    run_or_accepted = _build_run_responses("Run")
    events = {"200": {"description": "Events, up to `run_finished`.", "content": {"text/event-stream": {}}}}

    health = _build_operation("health", "Check that the server is up", healthy, [])
    list_machines = _build_operation("list_machines", "List the machines", _build_list_responses("Description"), [])
    list_runs = _build_operation(
        "list_runs",
        "List runs, newest first",
        _build_list_responses("Brief"),
        _build_query_parameters(ListRunsQuery),
        [422],
    )
    read_run = _build_operation("read_run", "Read a run", run, run_id_and_wait, [404, 422])
    read_events = _build_operation("read_events", "Stream a run's events", events, [run_id, last_event_id], [404])
    reply = _build_operation(
        "reply", "Reply to a pending request", run_or_accepted, [*run_id_and_wait, request_id], _ERROR_DESCRIPTIONS
    )
    resume_run = _build_operation(
        "resume_run",
        "Resume a failed, interrupted or cancelled run",
        run_or_accepted,
        run_id_and_wait,
        [404, 409, 422, 429],
    )
    cancel_run = _build_operation("cancel_run", "Cancel a run", run_or_accepted, [run_id], [404, 409])
    return {
        "/health": {"get": health | {"security": []}},
        "/machines": {"get": list_machines},
        "/runs": {"get": list_runs},
        "/runs/{run_id}": {"get": read_run},
        "/runs/{run_id}/events": {"get": read_events},
        "/runs/{run_id}/requests/{request_id}": {"post": reply | {"requestBody": _build_body("Verdict")}},
        "/runs/{run_id}/signals/{name}": {"post": _build_signal_operation(run_id_and_wait)},
        "/runs/{run_id}/resume": {"post": resume_run},
        "/runs/{run_id}/cancel": {"post": cancel_run},
    }


def _build_signal_operation(run_parameters: list[Json]) -> Json:
    idempotency_key = _build_idempotency_key("A signal with a key that the run has already seen has no effect.")
    parameters = [*run_parameters, _build_path_parameter("name"), idempotency_key]
    operation = _build_operation(
        "send_signal", "Send a signal to a run", _build_run_responses("Run"), parameters, [400, 404, 409, 413, 422]
    )
    payload = {"description": "The payload, which must match the `returns` of the step that waits for it."}
    return operation | {"requestBody": payload | {"content": {"application/json": {"schema": {}}}}}


def _build_idempotency_key(description: str) -> Json:
    schema = msgspec.json.schema(ClientKey)
    return {"name": "Idempotency-Key", "in": "header", "description": description, "schema": schema}


def _build_operation(
    operation_id: str, summary: str, responses: Json, parameters: list[Json], error_codes: Collection[int] = ()
) -> dict[str, Json]:
    errors = {
        str(code): _build_response(_ERROR_DESCRIPTIONS[code], _build_ref("Refusal"))
        for code in sorted({*error_codes, *_COMMON_ERROR_CODES})
    }
    return {"operationId": operation_id, "summary": summary, "parameters": parameters, "responses": responses | errors}


def _build_common_schemas() -> dict[str, Schema]:
    _, schemas = msgspec.json.schema_components(_SCHEMA_NAMES, ref_template=_REF_PREFIX + "{name}")
    # These types do not refer to each other, so no `$ref` needs to be renamed.
    for struct_type, name in _SCHEMA_NAMES.items():
        schemas[name] = schemas.pop(struct_type.__name__) | {"title": name}
    return schemas


def _build_machine_schemas(machine: ServedMachine) -> dict[str, Schema]:
    inputs_name = f"{machine.name}.inputs"
    outputs_name = f"{machine.name}.outputs"
    typed_output = {"properties": {"output": {"anyOf": [_build_ref(outputs_name), {"type": "null"}]}}}
    return {
        inputs_name: _rebase_refs(machine.input_schema, inputs_name),
        outputs_name: _rebase_refs(machine.output_schema or {}, outputs_name),
        f"{machine.name}.run": {"allOf": [_build_ref("Run"), typed_output]},
    }


def _rebase_refs(value: Json, schema_name: str) -> Json:
    """Point each `#/$defs/...` reference into the component `schema_name`, because `#` is now the whole document."""
    if isinstance(value, list):
        return [_rebase_refs(item, schema_name) for item in value]
    if not isinstance(value, dict):
        return value
    rebased = {key: _rebase_refs(item, schema_name) for key, item in value.items()}
    target = value.get("$ref")
    if isinstance(target, str) and target.startswith("#/$defs/"):
        rebased["$ref"] = _REF_PREFIX + schema_name + target.removeprefix("#")
    return rebased


def _build_path_parameter(name: str) -> Json:
    return {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}


def _build_query_parameters(query_type: type[Struct]) -> list[Json]:
    properties = msgspec.json.schema(query_type)["$defs"][query_type.__name__]["properties"]
    return [{"name": name, "in": "query", "schema": _remove_null(schema)} for name, schema in properties.items()]


def _remove_null(schema: Schema) -> Schema:
    """Remove the null type and the null default: a query parameter is omitted, never null."""
    return {key: value for key, value in unwrap_nullable(schema).items() if value is not None}


def _build_run_responses(schema_name: str) -> dict[str, Json]:
    return {
        "200": _build_response("The run has stopped; see its `status`.", _build_ref(schema_name)),
        "202": _build_response("The run is in progress.", _build_ref(schema_name)),
    }


def _build_list_responses(schema_name: str) -> Json:
    return {"200": _build_response("The list.", {"type": "array", "items": _build_ref(schema_name)})}


def _build_response(description: str, schema: Schema) -> dict[str, Json]:
    return {"description": description, "content": {"application/json": {"schema": schema}}}


def _build_body(schema_name: str) -> Json:
    return {"required": True, "content": {"application/json": {"schema": _build_ref(schema_name)}}}


def _build_ref(schema_name: str) -> Schema:
    return {"$ref": _REF_PREFIX + schema_name}
