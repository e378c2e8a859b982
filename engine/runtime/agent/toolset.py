"""The tools that one `ask` offers its model. Every call gets exactly one result, whether it succeeds or fails."""

from collections import Counter
from collections.abc import Awaitable, Sequence
from itertools import groupby
from typing import Self

from msgspec import Struct

from engine.language import limits, nodes
from engine.language.diagnostics import format_names
from engine.language.errors import EngineError, RunStoppedError
from engine.language.validation import SchemaValidator
from engine.language.values import Json, format_preview, get_type_name, is_too_deep, to_json, to_text
from engine.runtime.address import FORK_SUFFIX, format_list_tools_suffix, format_tool_call_suffix
from engine.runtime.agent import prompts
from engine.runtime.agent.compaction import truncate_middle
from engine.runtime.agent.transfer_tools import TransferTools
from engine.runtime.approvals import CallApprover
from engine.runtime.effects import EffectLocation
from engine.runtime.invocation import MachineExecutor, invoke_callee, report_rejected_call, resolve_callees
from engine.runtime.mcp_types import MCP_OUTPUT_VALIDATOR, McpToolReference
from engine.runtime.model import Attachment, Message, ToolCall, ToolSpec
from engine.runtime.program import Program
from engine.runtime.scope import StepScope
from engine.runtime.tool import Arguments, Tool
from engine.runtime.tool_schemas import flatten_root_schema

MAX_OBSERVATION_LENGTH = 20_000
MAX_CONCURRENT_CALLS = 16


class _BoundTool(Struct, frozen=True):
    """A callee with the arguments that the machine's `with` fixes."""

    tool_use: nodes.ToolUse
    callee: Tool | Program
    fixed_arguments: Arguments

    @property
    def hidden_inputs(self) -> set[str]:
        """The inputs that only the machine's author can set."""
        callee = self.callee
        reserved = callee.metadata.author_only_inputs if isinstance(callee, Tool) else callee.machine.inputs.env
        return {*self.fixed_arguments, *reserved}

    def build_spec(self, name: str) -> ToolSpec:
        inputs = self.callee.inputs
        hidden_inputs = self.hidden_inputs
        if not hidden_inputs <= inputs.properties.keys():  # a root `anyOf` or similar may declare the others
            inputs = SchemaValidator(flatten_root_schema(inputs.schema))
        properties = {key: schema for key, schema in inputs.properties.items() if key not in hidden_inputs}
        required = [key for key in inputs.required if key not in hidden_inputs]
        return ToolSpec(name, self.callee.description, inputs.schema | {"properties": properties, "required": required})


class Toolset:
    """Describes a step's tools to its model in `specs`, and executes the model's calls."""

    def __init__(
        self,
        tools: dict[str, _BoundTool],
        scope: StepScope,
        execute_machine: MachineExecutor,
        transfer_tools: TransferTools,
    ) -> None:
        self.transfer_tools = transfer_tools
        self._tools = tools
        self._scope = scope
        self._execute_machine = execute_machine
        self.specs = (*(tool.build_spec(name) for name, tool in tools.items()), *transfer_tools.specs)

    @classmethod
    async def from_step(
        cls, step: nodes.AskStep, scope: StepScope, execute_machine: MachineExecutor, transfer_tools: TransferTools
    ) -> Self:
        """Resolve the `tools` of `step`. An MCP tool whose name is not unique is prefixed with its server's name.

        Raises an `expression` error if a `with` is not an object, and the errors of `resolve_callees`.
        """
        entries: list[tuple[str, str, _BoundTool]] = []
        for index, tool_use in enumerate(step.tools):
            arguments = tool_use.arguments.evaluate(scope.variables) if tool_use.arguments else {}
            if type(arguments) is not dict:
                raise EngineError("expression", f"`with` must be an object, not {get_type_name(arguments)}")
            target = scope.frame.program.callees[tool_use.reference.value]
            server_prefix = f"{target.server}_" if isinstance(target, McpToolReference) else ""
            location = scope.get_location(step, format_list_tools_suffix(index))
            for callee in await resolve_callees(target, scope, location):
                if server_prefix and target.name != callee.name:  # the entry offers all of a server's tools
                    name = f"{tool_use.name}_{callee.name}" if tool_use.name else callee.name
                    input_names = flatten_root_schema(callee.inputs.schema).get("properties", {})
                    fixed = {key: value for key, value in arguments.items() if key in input_names}
                else:
                    name = tool_use.name or callee.name
                    fixed = arguments
                entries.append((name, server_prefix, _BoundTool(tool_use, callee, fixed)))
        name_counts = Counter(name for name, _, _ in entries)
        name_counts.update(transfer_tools.targets.keys())
        tools = {prefix + name if name_counts[name] > 1 else name: tool for name, prefix, tool in entries}
        return cls(tools, scope, execute_machine, transfer_tools)

    async def execute_calls(self, calls: Sequence[ToolCall], location: EffectLocation, results: list[Message]) -> None:
        """Execute the `calls` of the model response at `location`, and append each result to the empty `results`.

        Consecutive read-only calls run concurrently. Errors become results, except for `RunStoppedError`.
        """
        handler = self._scope.frame.run.handler
        for read_only, group in groupby(calls, self._is_read_only):
            call_count = len(list(group))
            offset = len(results)

            def run_branch(index: int, offset: int = offset) -> Awaitable[Message]:
                call_location = location.with_suffix(format_tool_call_suffix(offset + index))
                return self._execute_call(calls[offset + index], call_location)

            if read_only and call_count > 1:
                fork_location = location.with_suffix(format_tool_call_suffix(offset) + FORK_SUFFIX)
                results += await handler.run_branches(fork_location, run_branch, call_count, MAX_CONCURRENT_CALLS)
            else:
                for index in range(call_count):
                    results.append(await run_branch(index))

    def _is_read_only(self, call: ToolCall) -> bool:
        tool = self._tools.get(call.name)
        return tool is not None and isinstance(tool.callee, Tool) and tool.callee.metadata.read_only

    async def _execute_call(self, call: ToolCall, location: EffectLocation) -> Message:
        frame = self._scope.frame
        failed = False
        approver = None
        images: tuple[Attachment, ...] = ()
        try:
            if call.name in self.transfer_tools.targets:
                return self.transfer_tools.execute_call(call, location)
            if reason := self._get_rejection_reason(call):
                raise report_rejected_call(frame, location, call, reason)
            tool = self._tools[call.name]
            inputs = call.arguments | tool.fixed_arguments
            approver = CallApprover(tool.tool_use, self._scope.variables, tool.hidden_inputs)
            output = await invoke_callee(
                frame,
                location,
                tool.tool_use,
                call.name,
                tool.callee,
                inputs,
                self._execute_machine,
                approver,
                inside_ask=True,
            )
            text = _format_result(output, tool.callee)
            images = _extract_images(output, tool.callee)
        except RunStoppedError:
            raise
        except EngineError as error:
            text = f"Error: {error.message}" + (f"\n{to_json(error.output)}" if error.output else "")
            failed = True
        if approver and approver.edits:
            text = prompts.EDITED_CALL.format(edits=to_json(approver.edits), result=text)
        text = truncate_middle(frame.run.redactor.redact(text), MAX_OBSERVATION_LENGTH)
        return Message("tool", text, call_id=call.id, failed=failed, attachments=images)

    def _get_rejection_reason(self, call: ToolCall) -> str | None:
        if call.provider_error is not None:
            return f"the provider rejected the call {format_preview(call.malformed, 500)}: {call.provider_error}"
        if call.name not in self._tools:
            names = format_names([spec.name for spec in self.specs], max_count=200)
            return f"there is no tool `{call.name}`; the tools are {names}"
        if call.malformed is not None:
            return f"the arguments for `{call.name}` must be one JSON object, not {format_preview(call.malformed, 200)}"
        if is_too_deep(call.arguments):
            return f"the arguments for `{call.name}` are nested more than {limits.NESTING_DEPTH} deep"
        if forbidden_inputs := call.arguments.keys() & self._tools[call.name].hidden_inputs:
            return f"{format_names(sorted(forbidden_inputs))} cannot be given to `{call.name}`; call it again without"
        return None


def _extract_images(output: Json, callee: Tool | Program) -> tuple[Attachment, ...]:
    images = output.get("images", ()) if callee.outputs is MCP_OUTPUT_VALIDATOR else ()
    return tuple(Attachment(callee.name, image["media_type"], image["data"], from_tool=True) for image in images)


def _format_result(output: Json, callee: Tool | Program) -> str:
    """Return `output` as text for a model: an MCP result's text, the value of a lone `{result}`, or else JSON."""
    if callee.outputs is MCP_OUTPUT_VALIDATOR:
        return to_text(output["text"] or output["data"])
    value = output["result"] if type(output) is dict and output.keys() == {"result"} else output
    return value if type(value) is str else to_json(value)
