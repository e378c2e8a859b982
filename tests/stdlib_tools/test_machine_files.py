import inspect
from importlib import import_module
from pathlib import Path

import pytest
import yaml

from engine.language.errors import InvalidMachine
from engine.tools.linker import STANDARD_TOOLS_DIRECTORY, list_standard_tools, load_standard_tool


@pytest.mark.parametrize("name", list_standard_tools())
def test_machine_inputs_match_function_parameters(name):
    (step,) = yaml.load((STANDARD_TOOLS_DIRECTORY / f"{name}.yaml").read_bytes(), yaml.CSafeLoader)["steps"]
    module, function = step["call"].split(":")
    _, *parameters = inspect.signature(getattr(import_module(module), function)).parameters
    assert list(load_standard_tool(name).inputs.properties) == parameters


@pytest.mark.parametrize(
    ("file", "entry"), [("docs/tools.md", "| `{}` |"), ("schemas/machine.schema.json", '"std/{}"')]
)
def test_docs_and_editor_schema_list_every_tool(file, entry):
    text = (Path(__file__).parents[2] / file).read_text(encoding="utf-8")
    assert [name for name in list_standard_tools() if entry.format(name) not in text] == []


def test_error_in_tool_file_is_reported_with_position(monkeypatch, tmp_path):
    (tmp_path / "new.yaml").write_text("machine: new\ninputs: {text: strng}\nsteps: [{compute: 1}]")
    monkeypatch.setattr("engine.tools.linker.STANDARD_TOOLS_DIRECTORY", tmp_path)
    with pytest.raises(InvalidMachine, match=r"new\.yaml:2:.*strng"):
        load_standard_tool("new")
