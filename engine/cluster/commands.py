"""Building the commands that a client sends to a workflow."""

import os
from pathlib import Path
from secrets import token_hex

from msgspec.structs import replace

from engine.cluster.messages import (
    PROTOCOL_VERSION,
    MachineReference,
    RunCommand,
    SecretVariables,
)
from engine.execution.options import (
    RunOptions,
    get_data_directory,
    normalize_json,
    reject_unknown_options,
)
from engine.execution.plan import validate_run_inputs
from engine.execution.runner import Inputs
from engine.language.errors import UsageError
from engine.runtime.program import LinkedProgram
from engine.runtime.redaction.redactor import Redactor
from engine.tracing.settings import read_trace_context


def create_command(options: RunOptions) -> RunCommand:
    """Return a command with `options`. Raises `UsageError` for an option that cannot be sent to a worker."""
    reject_unknown_options(options)
    if options.get("clients") or not isinstance(options.get("model") or "", str):
        raise UsageError("a custom model client cannot be sent to a worker; pass a model name as `model`")
    worker_options = {
        name: value
        for name in ("model", "models", "allow", "budget", "session", "cache", "assuming")
        if (value := options.get(name))
    }
    if workspace := options.get("workspace"):
        worker_options["workspace"] = str(Path(workspace).resolve())
    return RunCommand(
        command_id=token_hex(8),
        options=normalize_json(worker_options, "the paths and options are"),
        emit_events=options.get("on_event") is not None,
        data_directory=str(get_data_directory(options)),
        version=PROTOCOL_VERSION,
        trace_context=read_trace_context(),
    )


def create_start_command(linked_program: LinkedProgram, inputs: Inputs, options: RunOptions) -> RunCommand:
    """Return the command for a new run. Raises `UsageError` for invalid `inputs` or `options`."""
    command = create_command({**options, "workspace": options.get("workspace") or "."})
    redactor = create_client_redactor(linked_program)
    validated_inputs, environment = validate_run_inputs(linked_program, inputs, redactor)
    redactor.validate_tokenizable(validated_inputs)
    tokenized_inputs = redactor.tokenize({"inputs": validated_inputs, "environment": environment})
    return replace(
        command,
        machine=MachineReference.from_program(linked_program),
        tokenized_inputs=tokenized_inputs,
        default_model=os.environ.get("ENGINE_MODEL"),
    )


def create_client_redactor(variables: LinkedProgram | SecretVariables) -> Redactor:
    """The client needs no secret, but those that it has must not reach Temporal in an input or a reply."""
    return Redactor.from_available_variables(variables.secret_names, os.environ, variables.api_key_variables)
