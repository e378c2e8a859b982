"""The snapshot of a run's machine files and tool signatures, from which it resumes and replays."""

from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import msgspec
from msgspec import Struct, field
from msgspec.structs import replace

from engine.language import nodes
from engine.language.diagnostics import DiagnosticReport
from engine.language.errors import InvalidMachine
from engine.language.sources import SourceCache
from engine.language.validation import Schema, SchemaValidator
from engine.language.values import Json
from engine.ledger.records import compute_digest, encode_json
from engine.runtime.mcp_types import McpToolReference
from engine.runtime.program import VALIDATOR_PREFIX, LinkedProgram, Program
from engine.runtime.redaction.redactor import Redactor
from engine.runtime.tool import Arguments, Tool, ToolContext, ToolMetadata
from engine.tools.linker import Linker
from engine.tools.references import PACKAGE_PREFIX


class EncodedSnapshot(NamedTuple):
    """A snapshot as it is stored, with its secrets tokenized."""

    content_hash: str
    content: bytes


class _ToolSnapshot(Struct, frozen=True, omit_defaults=True):
    """The parts of a tool that determine a run's requests. The code is excluded, so that a fix applies on resume."""

    name: str
    description: str
    inputs: Schema
    outputs: Schema | None
    capability: nodes.Capability | None = None
    read_only: bool = False
    author_only_inputs: tuple[str, ...] = field(default=(), name="author_only")
    delay_parameter: str | None = field(default=None, name="waits")
    takes_context: bool = False

    @classmethod
    def from_tool(cls, tool: Tool) -> _ToolSnapshot:
        return cls(
            tool.name,
            tool.description,
            tool.inputs.schema,
            tool.outputs.schema if tool.outputs else None,
            tool.metadata.capability,
            tool.metadata.read_only,
            tool.metadata.author_only_inputs,
            tool.metadata.delay_parameter,
            tool.metadata.deps_type is not None,
        )

    def to_tool(self, implementation: Tool | None) -> Tool:
        recorded = ToolMetadata(delay_parameter=self.delay_parameter, deps_type=Any if self.takes_context else None)
        metadata = replace(
            implementation.metadata if implementation else recorded,
            capability=self.capability,
            read_only=self.read_only,
            author_only_inputs=self.author_only_inputs,
        )
        outputs = None if self.outputs is None else SchemaValidator(self.outputs)
        call = implementation.call if implementation else _reject_call
        return Tool(self.name, self.description, SchemaValidator(self.inputs), outputs, call, metadata)


class _ProgramSnapshot(Struct, frozen=True, omit_defaults=True):
    texts: dict[str, str]  # by path
    tools: dict[str, dict[str, _ToolSnapshot]]  # by machine path, then by reference
    package_files: dict[str, str] = {}  # paths by `pkg:` reference


# Each entry holds the secrets that the snapshot was tokenized with.
_snapshot_cache: WeakKeyDictionary[LinkedProgram, tuple[object, EncodedSnapshot]] = WeakKeyDictionary()


def create_snapshot(linked_program: LinkedProgram, redactor: Redactor) -> EncodedSnapshot:
    """Return the snapshot of `linked_program`, with the secrets of `redactor` tokenized."""
    cached = _snapshot_cache.get(linked_program)
    if cached and cached[0] == redactor.secrets:
        return cached[1]
    texts = {str(path): text for path, text in linked_program.source_texts.items()}
    tools = {
        str(program.machine.path): {
            reference: _ToolSnapshot.from_tool(callee)
            for reference, callee in program.callees.items()
            if isinstance(callee, Tool)
        }
        for program in linked_program.program.list_reachable_programs()
    }
    package_files = {
        reference: str(callee.machine.path)
        for program in linked_program.program.list_reachable_programs()
        for reference, callee in program.callees.items()
        if isinstance(callee, Program) and reference.startswith(PACKAGE_PREFIX)
    }
    content = encode_json(redactor.tokenize(msgspec.to_builtins(_ProgramSnapshot(texts, tools, package_files))))
    snapshot = EncodedSnapshot(compute_digest(content).hex(), content)
    _snapshot_cache[linked_program] = redactor.secrets, snapshot
    return snapshot


def load_snapshot(file: str, snapshot: Json, with_code: bool) -> LinkedProgram:
    """Link the machine `file` from a decoded `snapshot`. Raises `InvalidMachine` if it no longer links.

    Without `with_code`, no user module is imported and no tool can be called.
    """
    linker = _SnapshotLinker(msgspec.convert(snapshot, _ProgramSnapshot), with_code)
    linked_program = linker.link(Path(file))
    if linked_program is None or linker.report.has_errors:
        raise InvalidMachine(linker.report.diagnostics)
    return linked_program


class _SnapshotLinker(Linker):
    def __init__(self, snapshot: _ProgramSnapshot, with_code: bool) -> None:
        super().__init__(SourceCache(), DiagnosticReport())
        self.sources.texts.update({Path(path): text for path, text in snapshot.texts.items()})
        self._tool_snapshots = snapshot.tools
        self._package_files = snapshot.package_files
        self._with_code = with_code

    def resolve_class(self, reference: str, machine_path: Path) -> Tool:
        implementation = super().resolve_class(reference, machine_path) if self._with_code else None
        return self._tool_snapshots[str(machine_path)][VALIDATOR_PREFIX + reference].to_tool(implementation)

    def locate_package_file(self, reference: str) -> Path:
        return Path(self._package_files[reference])

    def resolve(self, reference: str, machine: nodes.MachineDefinition) -> Tool | Program | McpToolReference | None:
        if not (tool_snapshot := self._tool_snapshots[str(machine.path)].get(reference)):
            return super().resolve(reference, machine)
        implementation = super().resolve(reference, machine) if self._with_code else None
        return tool_snapshot.to_tool(implementation if isinstance(implementation, Tool) else None)


async def _reject_call(_context: ToolContext, _arguments: Arguments) -> Json:
    raise AssertionError("a tool that was loaded without its code was called")
