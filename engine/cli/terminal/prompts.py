"""Interactive prompts for approvals and `ask_person` steps."""

import json
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext

from engine.cli.terminal.output import print_message
from engine.language.validation import Schema, SchemaValidator, ValidationError, get_non_null_types, unwrap_nullable
from engine.language.values import Json, to_json, to_text
from engine.runtime.approvals import validate_edits
from engine.runtime.inputs import parse_typed_text
from engine.runtime.tool import Arguments
lazy from engine.cli.terminal.line_editor import read_answer  # slow to import, and most runs never prompt

_BOOLEAN_BY_WORD = frozendict(y=True, yes=True, n=False, no=False)
_TYPE_LABELS = frozendict(boolean="y/n", string="text", array="JSON array", object="JSON object")


class TerminalPrompter:
    """A `UserPrompter` for the terminal. Its methods raise `EOFError` at the end of input.

    `lock_terminal` returns a context in which nothing else writes to the terminal.
    """

    def __init__(self, lock_terminal: Callable[[], AbstractContextManager[None]] = nullcontext) -> None:
        self._lock_terminal = lock_terminal

    async def approve(self, tool: str, arguments: Arguments, edits_schema: Schema | None = None) -> bool | Arguments:
        """Print the call of `tool` with `arguments`, and return whether the user approves it, or their edits."""
        with self._lock_terminal():
            print_message(f"{_to_printable_json(tool)[1:-1]} needs your approval", "bold")
            for line in format_call_arguments(arguments):
                print_message(f"  {line}")
            edits: Arguments = {}
            while True:
                prompt = "Allow it? [y/N/edit] " if edits_schema else "Allow it? [y/N] "
                word = (await read_answer(prompt)).strip().casefold() or "no"
                if edits_schema and word in ("e", "edit"):
                    edits |= await _read_edits(arguments | edits, edits_schema)
                    for line in format_call_arguments(arguments | edits):
                        print_message(f"  {line}")
                    continue
                if word in _BOOLEAN_BY_WORD:
                    return _BOOLEAN_BY_WORD[word] and (edits or True)
                print_message("answer y or n", "red")

    async def answer(self, prompt: str, returns: SchemaValidator | None) -> Json:
        """Print `prompt`, and read each field of `returns`, or one line of text if that is None."""
        with self._lock_terminal():
            print_message(prompt.strip(), "bold")
            if returns is None:
                return {"text": await read_answer("answer: ")}
            return returns.validate(
                {name: await _FieldPrompt(name, returns).read_value() for name in returns.properties}
            )


async def _read_edits(arguments: Arguments, schema: Schema) -> Arguments:
    """Prompt for each editable argument until its value is valid. An empty line keeps the current value."""
    edits: Arguments = {}
    for name in schema["properties"]:
        while text := await read_answer(f"{name} [{_to_printable_json(arguments.get(name))}]: "):
            try:
                edits |= validate_edits({name: text}, schema)
                break
            except ValidationError as error:
                print_message(str(error), "red")
    return edits


class _FieldPrompt:
    """Prompts for the field `name` of `returns` until the value is valid."""

    def __init__(self, name: str, returns: SchemaValidator) -> None:
        self._name = name
        self._schema = returns.properties[name]
        self._is_optional = name not in returns.required
        self._non_null_schema = unwrap_nullable(self._schema)
        self._types = get_non_null_types(self._non_null_schema)
        self._choices = [choice for choice in self._non_null_schema.get("enum", ()) if choice is not None]
        self._validator = SchemaValidator(returns.schema | {"required": []})

    async def read_value(self) -> Json:
        if description := self._schema.get("description"):
            print_message(description, "dim")
        for number, choice in enumerate(self._choices, 1):
            marker = f"{number})" if self._get_choices_by_number() else "-"
            print_message(f"  {marker} {to_text(choice)}")
        while True:
            value = self._parse_value(await read_answer(f"{self._name} ({self._format_type_hint()}): "))
            try:
                return self._validator.validate({self._name: value})[self._name]
            except ValidationError as error:
                print_message(str(error), "red")

    def _get_choices_by_number(self) -> dict[str, Json]:
        """Return the choices by menu number, or nothing if a numeric choice would make the numbers ambiguous."""
        if any(to_text(choice).isdigit() for choice in self._choices):
            return {}
        return {str(number): choice for number, choice in enumerate(self._choices, 1)}

    def _format_type_hint(self) -> str:
        labels = [_TYPE_LABELS.get(name, name) for name in self._types]
        hint = "choose one" if self._choices else " or ".join(labels) or "text or JSON"
        if not self._is_optional:
            return hint
        default = self._schema.get("default")
        return f"{hint}, optional" if default is None else f"{hint}, default {to_json(default)}"

    def _parse_value(self, text: str) -> Json:
        word = text.strip()
        if not word and self._is_optional:
            return self._schema.get("default")
        if self._types == ["boolean"] and word.casefold() in _BOOLEAN_BY_WORD:
            return _BOOLEAN_BY_WORD[word.casefold()]
        return self._get_choices_by_number().get(
            word, parse_typed_text(word if self._choices else text, self._non_null_schema)
        )


def format_call_arguments(arguments: Arguments) -> Iterator[str]:
    """Yield lines that show `arguments` in full. A string that JSON would escape is printed verbatim as a block."""
    for key, value in arguments.items():
        name = _to_printable_json(key)[1:-1]
        if isinstance(value, str) and set(value) & set('\n"\\') and value.replace("\n", "").isprintable():
            yield f"{name}:"
            yield from (f"  │ {line}" for line in value.split("\n"))
        elif value is not None:
            yield f"{name}: {_to_printable_json(value)}"
    if unset_names := [_to_printable_json(key)[1:-1] for key, value in arguments.items() if value is None]:
        yield f"(not set: {', '.join(unset_names)})"


def _to_printable_json(value: Json) -> str:
    """Serialize `value` as JSON, escaping every non-printable character."""
    return "".join(
        character if character.isprintable() else json.dumps(character)[1:-1] for character in to_json(value)
    )
