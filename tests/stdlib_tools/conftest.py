import asyncio
import inspect

import pytest

from engine.language.errors import EngineError
from engine.runtime.permissions import Permissions
from engine.runtime.tool import ToolContext, get_standard_tool_metadata


class ToolHarness:
    """Calls the standard tools' functions in a temporary workspace."""

    def __init__(self, root):
        self.root = root
        self.data_directory = root / "store"
        self.source_files = frozenset()
        self.set_permissions()

    def set_permissions(self, *callee_rules, sandbox=None, **root_rules):
        """Set the root machine's rules, then restrict them by the rules of each called machine."""
        self.permissions = Permissions.from_rules(
            {"write": "allow", "shell": "allow", "http": "allow"} | root_rules, (), sandbox
        )
        for rules in callee_rules:
            self.permissions = self.permissions.restrict_to(
                {key: rules[key] for key in rules if key != "sandbox"}, rules.get("sandbox")
            )

    def write_files(self, files):
        for name, content in files.items():
            (self.root / name).parent.mkdir(parents=True, exist_ok=True)
            (self.root / name).write_bytes(content if isinstance(content, bytes) else content.encode())

    @property
    def context(self):
        return ToolContext(self.root, self.data_directory, self.source_files, self.permissions)

    def start_tool(self, tool, **arguments):
        return tool(self.context, **dict.fromkeys(list(inspect.signature(tool).parameters)[1:]) | arguments)

    def call_tool(self, tool, **arguments):
        result = self.start_tool(tool, **arguments)
        output = asyncio.run(result) if inspect.iscoroutine(result) else result
        if get_standard_tool_metadata(tool).validate_output:
            get_standard_tool_metadata(tool).validate_output({"check": None} | arguments, output)
        return output

    def assert_error(self, tool, kind="tool", **arguments):
        with pytest.raises(EngineError) as raised:
            self.call_tool(tool, **arguments)
        assert raised.value.kind == kind, raised.value.message
        assert str(self.root) not in raised.value.message
        return raised.value

    def assert_permission_denied(self, tool, **arguments):
        """Assert that the guard rejects the call, and that the tool also rejects it when the guard is skipped."""
        with pytest.raises(EngineError) as raised:
            get_standard_tool_metadata(tool).guard(self.context, arguments)
        assert raised.value.kind == "permission"
        return self.assert_error(tool, "permission", **arguments)


@pytest.fixture
def harness(tmp_path):
    (tmp_path / "workspace").mkdir()
    return ToolHarness((tmp_path / "workspace").resolve())


@pytest.fixture
def small_output_limit(monkeypatch):
    monkeypatch.setattr("engine.language.limits.TOOL_OUTPUT_BYTES", 1000)
