"""Loading of a machine together with all the tools and machines that it references."""

import os
from functools import cache, partial
from importlib.resources import files
from pathlib import Path

from msgspec.structs import replace

from engine.language import nodes, walk
from engine.language.diagnostics import DiagnosticReport, find_closest_match, suggest_name
from engine.language.errors import InvalidMachine, UsageError
from engine.language.parser import parse_machine
from engine.language.sources import SourceCache
from engine.language.validation import Schema
from engine.runtime.mcp_types import McpToolReference
from engine.runtime.program import ATTACH_TOOL_REFERENCE, VALIDATOR_PREFIX, LinkedProgram, Program
from engine.runtime.tool import Tool
from engine.tools.examples import link_examples
from engine.tools.python import load_python_tool
from engine.tools.references import PACKAGE_PREFIX, UnresolvedToolError, find_package_file
lazy from engine.tools.field_classes import load_field_class

STANDARD_TOOLS_DIRECTORY = Path(str(files("engine.stdlib_tools")))
MACHINE_SUFFIXES = (".yaml", ".yml")

_REFERENCE_SYNTAX_HINT = (
    "expected `std/NAME`, `./other.yaml`, `pkg:PACKAGE/other.yaml`, `./file.py:function`, `package.module:function` "
    "or `mcp/SERVER/TOOL`"
)


class Linker:
    """Reads machine files through `sources`, resolves their tool references, and adds diagnostics to `report`."""

    def __init__(self, sources: SourceCache, report: DiagnosticReport) -> None:
        self.sources = sources
        self.report = report
        self._code_files: set[Path] = set()  # the Python files that tools import, or would if they existed
        self._programs: dict[Path, Program | None] = {}
        self._unlinked_programs: list[Program] = []

    def link(self, path: Path) -> LinkedProgram | None:
        """Return the linked program at the absolute `path`, or None if it cannot be parsed; `report` has the reason."""
        root_program = self._load_program(path)
        while self._unlinked_programs:
            self._resolve_callees(self._unlinked_programs.pop())
        return LinkedProgram(root_program, self.sources.texts, self._code_files) if root_program else None

    def _load_program(self, path: Path) -> Program | None:
        if path not in self._programs:
            validators: dict[str, Tool] = {}
            machine = parse_machine(path, self.sources, self.report, partial(self._load_class_schema, path, validators))
            self._programs[path] = program = Program(machine) if machine else None
            if program:
                program.callees.update(validators)
                self._unlinked_programs.append(program)
        return self._programs[path]

    def _load_class_schema(
        self, path: Path, validators: dict[str, Tool], reference: nodes.Located[str]
    ) -> Schema | None:
        """Return the schema of the class at `reference`, and add the tool that validates with it to `validators`."""
        try:
            tool = validators[VALIDATOR_PREFIX + reference.value] = self.resolve_class(reference.value, path)
        except UnresolvedToolError as error:
            self.report.add_error(reference.position, "bad-type", error.message, error.hint)
            return None
        return tool.inputs.schema

    def resolve_class(self, reference: str, machine_path: Path) -> Tool:
        """Return the tool that validates with the class at `reference`. Raises `UnresolvedToolError`."""
        return load_field_class(reference, machine_path.parent, self._code_files)

    def locate_package_file(self, reference: str) -> Path:
        """Return the path that the `pkg:` reference names. Raises `UnresolvedToolError`."""
        return find_package_file(reference)

    def _resolve_callees(self, program: Program) -> None:
        steps = list(walk.iter_machine_steps(program.machine))
        if any(isinstance(step, nodes.AskStep) and step.attach for step in steps):
            program.callees[ATTACH_TOOL_REFERENCE] = load_python_tool(ATTACH_TOOL_REFERENCE, STANDARD_TOOLS_DIRECTORY)
        for step in steps:
            if isinstance(step, nodes.AskStep):
                link_examples(program, step, STANDARD_TOOLS_DIRECTORY, self.report)
        for use in (use for step in steps for use in walk.get_tool_uses(step)):
            reference = use.reference.value
            try:
                if reference not in program.callees and (callee := self.resolve(reference, program.machine)):
                    program.callees[reference] = callee
            except UnresolvedToolError as error:
                self.report.add_error(use.reference.position, "unknown-tool", error.message, error.hint)

    def resolve(self, reference: str, machine: nodes.MachineDefinition) -> Tool | Program | McpToolReference | None:
        """Return the target of `reference` in `machine`, or None if it is a machine that cannot be parsed.

        Raises `UnresolvedToolError` if the target does not exist or cannot be loaded.
        """
        directory = machine.path.parent
        if reference.lower().endswith(MACHINE_SUFFIXES):
            return self._resolve_machine(reference, directory)
        if reference.startswith(PACKAGE_PREFIX) and "/" in reference:
            raise UnresolvedToolError(f"`{reference}` is not a machine file", "expected `pkg:PACKAGE/path.yaml`")
        if reference.startswith("std/"):
            return load_standard_tool(reference.removeprefix("std/"))
        if reference.startswith("mcp/"):
            return _resolve_mcp_reference(reference, machine)
        if ":" in reference:
            return load_python_tool(reference, directory, self._code_files)
        closest_match = find_closest_match(reference, list_standard_tools())
        hint = f"did you mean `std/{closest_match}`?" if closest_match else _REFERENCE_SYNTAX_HINT
        raise UnresolvedToolError(f"invalid tool reference `{reference}`", hint)

    def _resolve_machine(self, reference: str, directory: Path) -> Program | None:
        is_packaged = reference.startswith(PACKAGE_PREFIX)
        path = self.locate_package_file(reference) if is_packaged else Path(os.path.normpath(directory / reference))
        try:
            return self._load_program(path)
        except UsageError as error:
            closest_match = find_closest_match(path.name, (other.name for other in path.parent.glob("*.y*ml")))
            hint = f"did you mean `{closest_match}`?" if closest_match else "the path is relative to this file"
            raise UnresolvedToolError(error.message, hint) from None


def _resolve_mcp_reference(reference: str, machine: nodes.MachineDefinition) -> McpToolReference:
    server, _, tool = reference.removeprefix("mcp/").partition("/")
    if server not in machine.mcp:
        hint = (
            suggest_name(server, machine.mcp, "servers") if machine.mcp else "declare it under the top-level key `mcp`"
        )
        raise UnresolvedToolError(f"unknown MCP server `{server}`", hint)
    return McpToolReference(server, tool or None)


def list_standard_tools() -> list[str]:
    """Return the sorted names of the standard tools, without the `std/` prefix."""
    return sorted(path.stem for path in STANDARD_TOOLS_DIRECTORY.glob("*.yaml"))


@cache
def load_standard_tool(name: str) -> Tool:
    """Return the standard tool `name`. Raises `UnresolvedToolError` if it does not exist.

    A standard tool is defined as a machine with one `call` step. The result calls that step's function directly, and
    has the machine's description, inputs and outputs.
    """
    if name not in (names := list_standard_tools()):
        raise UnresolvedToolError(f"unknown standard tool `{name}`", suggest_name(name, names, "standard tools"))
    report = DiagnosticReport()
    machine = parse_machine(STANDARD_TOOLS_DIRECTORY / f"{name}.yaml", SourceCache(), report)
    if report.has_errors:
        raise InvalidMachine(report.diagnostics)
    assert machine and machine.outputs
    step = machine.steps[0]
    assert isinstance(step, nodes.CallStep)
    tool = load_python_tool(step.tool.reference.value, STANDARD_TOOLS_DIRECTORY)
    description = machine.description or ""
    return replace(
        tool, name=name, description=description, inputs=machine.inputs.validator, outputs=machine.outputs.validator
    )
