"""The `assuming` and `real` blocks of a test: name resolution, and the order in which responses are consumed."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress

from engine.language import nodes, walk
from engine.language.diagnostics import format_names, suggest_name
from engine.language.values import Json
from engine.runtime.effects import ReceiveSignal
from engine.runtime.mcp_types import McpToolReference
from engine.runtime.program import ATTACH_TOOL_REFERENCE, Program
from engine.testing.errors import TestFailureError
from engine.testing.stub_responses import StubResponse

_MAX_CALL_PATHS = 1_000


class StubSet:
    """The stubs of one execution of `case`. With `live`, a real model replaces the stubbed model responses."""

    def __init__(self, case: nodes.TestCase, program: Program, live: bool) -> None:
        self.live = live
        self.valid_names = set(iter_stub_names(program))
        self._case = case
        self._mcp_references = list_mcp_references(program)
        # With `mcp/SERVER`, any name may be a tool of that server, so a typo is only reported as an unused stub.
        self._accepts_any_name = any(reference.tool is None for reference in self._mcp_references)
        self._real_names = {name.value for name in case.real_names}
        self._call_counts: Counter[str] = Counter()

    def consume_response(self, names: Sequence[str]) -> StubResponse | None:
        """Return the next response for the first of `names` that the test mentions, or None if that is not stubbed.

        Raises `TestFailureError` if its list of responses is exhausted.
        """
        if (name := self._find_stub_name(names)) is None:
            return None
        stub = self._case.stubs[name]
        index = self._call_counts[name]
        self._call_counts[name] += 1
        if not isinstance(stub.value, list):
            return StubResponse(name, stub.value, stub.position)
        if index >= len(stub.value):
            message = f"`{name}` has no response for call {index + 1}: the list has {len(stub.value)}"
            raise TestFailureError(stub.position, message)
        return StubResponse(name, stub.value[index], stub.position)

    def consume_message(self, name: str) -> Json:
        """Return the next payload for the inbox `name`, or None if it is empty. A single value is delivered once."""
        stub = self._case.stubs.get(name)
        if stub is None or self._call_counts[name] >= (len(stub.value) if isinstance(stub.value, list) else 1):
            return None
        response = self.consume_response([name])
        return response and response.value

    def consume_expiry(self, names: Sequence[str]) -> bool:
        """Return whether the next response for `names` is `{$timeout: true}`, and consume it only if it is."""
        if not (response := self.consume_response(names)):
            return False
        if not response.expires_deadline:
            self._call_counts[response.name] -= 1
        return response.expires_deadline

    def consume_model_response(self, step: str) -> StubResponse | None:
        """Return the next response for `step`. With `live`, only stubbed errors apply, as they cannot be provoked."""
        if not self.live:
            return self.consume_response([step])
        with suppress(TestFailureError):  # a real model may take more turns than the list has responses
            if (response := self.consume_response([step])) and response.is_error:
                return response
        return None

    def is_real(self, names: Sequence[str]) -> bool:
        """Return whether `real` lists one of `names`, or a called machine that contains it."""
        return any(name == real or name.startswith(f"{real}.") for name in names for real in self._real_names)

    def is_real_and_unstubbed(self, names: Sequence[str]) -> bool:
        return self._find_stub_name(names) is None and self.is_real(names)

    def requires_server(self, server_name: str, step: str | None) -> bool:
        """Return whether the test may call a real tool of this MCP server. If not, the server is not started."""
        tool_names = self._get_referenced_tools(server_name)
        if None in tool_names and self._real_names - self.valid_names:
            return True
        return self.is_real([*filter(None, tool_names), *filter(None, [step])])

    def infer_server_tools(self, server_name: str) -> list[str]:
        """Return the tool names of an MCP server that is not started, inferred from the machine and the stubs."""
        referenced = self._get_referenced_tools(server_name)
        tool_names = list(filter(None, referenced))
        if None in referenced:
            default_server = next(reference.server for reference in self._mcp_references if reference.tool is None)
            prefix = f"{server_name}_"
            tool_names += [
                name.removeprefix(prefix)
                for name in self._case.stubs
                if name not in self.valid_names and (server_name == default_server or name.startswith(prefix))
            ]
        return list(dict.fromkeys(tool_names))

    def iter_name_failures(self) -> Iterator[TestFailureError]:
        """Yield a failure for each unknown name in `assuming` or `real`, and one for names that are in both."""
        stubbed = [(name, stub.position) for name, stub in self._case.stubs.items()]
        real = [(name.value, name.position) for name in self._case.real_names]
        for name, position in stubbed + real:
            if not (name in self.valid_names or self._accepts_any_name or self._has_valid_outer_segments(name)):
                hint = suggest_name(name, sorted(self.valid_names), "names")
                yield TestFailureError(position, f"`{name}` names no model step, call or tool: {hint}")
        if conflicts := self._real_names & self._case.stubs.keys():
            message = f"{format_names(sorted(conflicts))} cannot be in both `assuming` and `real`"
            yield TestFailureError(self._case.position, message)

    def iter_unused_failures(self) -> Iterator[TestFailureError]:
        """Yield a failure for each stub that has unconsumed responses."""
        for name, stub in self._case.stubs.items():
            response_count = len(stub.value) if isinstance(stub.value, list) else 1
            call_count = self._call_counts[name]
            if call_count >= response_count:
                continue
            if call_count:
                yield TestFailureError(
                    stub.position, f"`{name}` used only {call_count} of its {response_count} responses"
                )
            else:
                yield TestFailureError(stub.position, f"`{name}` is in `assuming`, but was never called")

    def _find_stub_name(self, names: Sequence[str]) -> str | None:
        name = next((name for name in names if name in self._case.stubs or name in self._real_names), None)
        return name if name in self._case.stubs else None

    def _get_referenced_tools(self, server_name: str) -> list[str | None]:
        """Return the server's tools that the program references. None is a reference to all of them."""
        return [reference.tool for reference in self._mcp_references if reference.server == server_name]

    def _has_valid_outer_segments(self, name: str) -> bool:
        """Check only the first and last segments of a long name, since `valid_names` may omit some call paths."""
        first, *rest = name.split(".")
        if len(rest) < 2 or first not in self.valid_names:
            return False
        return any(valid_name.rpartition(".")[2] == rest[-1] for valid_name in self.valid_names)


def get_signal_names(effect: ReceiveSignal) -> list[str]:
    """Return the names by which a test can refer to the signal that `effect` waits for, most specific first."""
    return list(dict.fromkeys((effect.location.step or effect.location.step_prefix + effect.name, effect.name)))


def list_mcp_references(root: Program) -> list[McpToolReference]:
    """Return the MCP tool references of `root` and of every machine that it calls."""
    callees = (callee for program in root.list_reachable_programs() for callee in program.callees.values())
    return [callee for callee in callees if isinstance(callee, McpToolReference)]


def iter_stub_names(root: Program) -> Iterator[str]:
    """Yield the names under which a test can stub an effect, or look it up in `calls`.

    The number of call paths can double with each level, so after `_MAX_CALL_PATHS` each machine is visited only once.
    """
    call_paths: list[tuple[Program, str, tuple[Program, ...]]] = [(root, "", ())]
    visited = {root}
    for program, prefix, callers in call_paths:
        for step in walk.iter_machine_steps(program.machine):
            if step.id and isinstance(step, nodes.AskStep | nodes.AskPersonStep | nodes.CallStep):
                yield prefix + step.id
            if isinstance(step, nodes.WaitStep) and step.signal:
                yield from (step.signal, prefix + (step.id or step.signal))
            if isinstance(step, nodes.AskStep) and step.inbox:
                yield step.inbox
            if isinstance(step, nodes.AskStep) and step.attach:
                name = program.callees[ATTACH_TOOL_REFERENCE].name
                yield from (name, prefix + name)
            for use in walk.get_tool_uses(step):
                callee = program.callees[use.reference.value]
                name = use.name or callee.name
                yield from (name, prefix + name)
                if not isinstance(callee, Program) or callee in callers:
                    continue
                if len(call_paths) < _MAX_CALL_PATHS or callee not in visited:
                    visited.add(callee)
                    label = step.id if step.id and isinstance(step, nodes.CallStep) else name
                    call_paths.append((callee, f"{prefix}{label}.", (*callers, callee)))
