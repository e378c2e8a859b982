"""The machines that a server exposes, each with the options of its runs."""

import os
from collections.abc import Collection, Iterable
from copy import copy

from msgspec import Struct

from engine.api import Machine
from engine.execution.local_runner import LocalRunner
from engine.execution.options import RunOptions, build_run_config
from engine.language.diagnostics import suggest_name
from engine.language.errors import UsageError
from engine.language.validation import Schema
from engine.models.tool_names import sanitize_tool_name
from engine.runtime.model_resolver import list_model_aliases


class MachineDescription(Struct, frozen=True):
    """A machine's name, description and schemas."""

    name: str
    description: str
    inputs: Schema
    outputs: Schema | None


class ServedMachine:
    """A machine, with the server's `options` reduced to the model aliases that it declares.

    The constructor raises `UsageError` for invalid options.
    """

    def __init__(self, machine: Machine, options: RunOptions) -> None:
        self.machine = machine
        self.program = machine.linked_program.program
        self.name = sanitize_tool_name(machine.name)  # valid in a URL and as a tool name
        self.description = machine.description
        aliases = list_model_aliases(self.program)
        alias_overrides = {alias: model for alias, model in options.get("models", {}).items() if alias in aliases}
        self.options: RunOptions = {**options, "models": alias_overrides}
        build_run_config(self.program, self.options)  # rejects invalid options at startup

    @property
    def input_schema(self) -> Schema:
        """The schema of the inputs, in which those that the server's environment supplies are optional."""
        supplied = {name for name, variable in self.program.machine.inputs.env.items() if variable in os.environ}
        inputs = self.program.inputs
        schema = inputs.schema | {"required": [name for name in inputs.required if name not in supplied]}
        return schema | {"additionalProperties": True} if self.program.machine.unknown_fields == "ignore" else schema

    @property
    def output_schema(self) -> Schema | None:
        """The schema of the output, if the machine declares one."""
        return self.program.outputs.schema if self.program.outputs else None

    def bind_deps(self, deps: object) -> ServedMachine:
        """Return this machine with `deps` in place of the server's, unless `deps` is None."""
        bound = copy(self)
        if deps is not None:
            bound.options = {**self.options, "deps": deps}
        return bound

    def build_run_options(self, run_id: str, session: str | None) -> RunOptions:
        """Return the options of a new run."""
        return {**self.options, "session": session, "run_id": run_id}

    def get_description(self) -> MachineDescription:
        """Return the machine's entry in `GET /machines`."""
        return MachineDescription(self.name, self.description, self.input_schema, self.output_schema)

    async def get_preflight_error(self) -> str | None:
        """Return the message of an error that would prevent every run from starting, such as a missing API key."""
        try:
            await LocalRunner().preflight(self.machine.linked_program, self.options)
        except UsageError as error:
            return error.message
        return None


def build_catalog(machines: Collection[Machine], options: RunOptions) -> dict[str, ServedMachine]:
    """Return `machines` by name. Raises `UsageError` for a duplicate name, or an alias that no machine declares."""
    aliases = _list_aliases(machines)
    for alias in options.get("models", {}).keys() - aliases:
        raise UsageError(f"there is no model alias `{alias}` to replace: {suggest_name(alias, aliases, 'aliases')}")
    catalog: dict[str, ServedMachine] = {}
    for machine in machines:
        served = ServedMachine(machine, options)
        path = served.program.machine.path
        first_path = catalog.setdefault(served.name, served).program.machine.path
        if first_path != path:
            raise UsageError(f"{first_path} and {path} are both named `{served.name}`; rename or omit one")
    return catalog


def _list_aliases(machines: Iterable[Machine]) -> list[str]:
    return [alias for machine in machines for alias in list_model_aliases(machine.linked_program.program)]
