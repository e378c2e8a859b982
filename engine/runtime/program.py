"""A machine with its tool references resolved."""

from collections.abc import Iterable
from pathlib import Path

from engine.language.diagnostics import Position
from engine.language.nodes import MachineDefinition
from engine.language.validation import SchemaValidator
from engine.language.walk import iter_model_specs
from engine.runtime.mcp_types import McpToolReference
from engine.runtime.tool import Tool
lazy from engine.runtime.example_set import ExampleSet  # only for an annotation; that module imports this one

ATTACH_TOOL_REFERENCE = "engine.stdlib_tools.attachments:attach"  # the tool that implements the `attach` key
VALIDATOR_PREFIX = "validate:"  # precedes a class's reference, in the reference of the tool that runs its validators


class Program:
    """A machine and its callees. Calls can be cyclic, so the linker fills `callees` after it creates the program."""

    def __init__(self, machine: MachineDefinition) -> None:
        self.machine = machine
        self.name: str = machine.path.stem  # its name as a tool: the last part of its reference
        self.description: str = machine.description or ""
        self.inputs: SchemaValidator = machine.inputs.validator
        self.outputs: SchemaValidator | None = machine.outputs.validator if machine.outputs else None
        self.callees: dict[str, Tool | Program | McpToolReference] = {}  # by reference, without unresolved ones
        self.example_sets: dict[Position, ExampleSet] = {}  # by the position of the key `examples`

    def list_reachable_programs(self) -> list[Program]:
        """Return this program and every program that it can call, in breadth-first order."""
        programs = [self]
        visited = {self}
        for program in programs:
            for callee in program.callees.values():
                if isinstance(callee, Program) and callee not in visited:
                    visited.add(callee)
                    programs.append(callee)
        return programs


class LinkedProgram:
    """A program, its source files, and the environment variables that it reads.

    `source_texts` holds its machine, include and schema files. `code_files` are the files of its Python tools.
    """

    def __init__(self, program: Program, source_texts: dict[Path, str], code_files: Iterable[Path]) -> None:
        machines = [reachable.machine for reachable in program.list_reachable_programs()]
        self.program = program
        self.source_texts = source_texts
        self.source_files = frozenset(path.resolve() for path in (*source_texts, *code_files))
        self.secret_names = sorted({name for machine in machines for name in machine.secrets})
        self.api_key_variables = {
            spec.api_key_env for machine in machines for spec, _ in iter_model_specs(machine) if spec.api_key_env
        }
        self.input_variables = sorted({name for machine in machines for name in machine.inputs.env.values()})
