"""The variants of an evaluation: every combination of the values under `--matrix`."""

import csv
from collections.abc import Sequence
from itertools import product
from math import prod

from msgspec import Struct, field

from engine.execution.options import RunOptions
from engine.language.diagnostics import suggest_name
from engine.language.errors import UsageError
from engine.language.validation import SchemaValidator, ValidationError
from engine.language.values import Json, to_text
from engine.runtime.inputs import parse_typed_text
from engine.runtime.model_resolver import list_model_aliases
from engine.runtime.program import Program

MAX_VARIANTS = 100


class Variant(Struct, frozen=True):
    """One value for each key of a matrix. `inputs` and `aliases` are the parts of `settings` that name those."""

    settings: dict[str, Json] = field(default_factory=dict)
    inputs: dict[str, Json] = field(default_factory=dict)
    aliases: dict[str, str] = field(default_factory=dict)
    model: str | None = None

    @property
    def label(self) -> str:
        return " ".join(f"{key}={to_text(value)}" for key, value in self.settings.items())

    def apply_options(self, options: RunOptions) -> RunOptions:
        """Return `options` with this variant's models."""
        aliases = {**options.get("models", {}), **self.aliases}
        return {**options, "model": self.model or options.get("model"), "models": aliases}


def parse_matrix(program: Program, arguments: Sequence[str]) -> list[Variant]:
    """Return the variants for `KEY=A,B` `arguments`, or one with no settings. Raises `UsageError` for a bad one."""
    aliases = list_model_aliases(program)
    axes: dict[str, list[Json]] = {}
    for argument in arguments:
        key, separator, text = argument.partition("=")
        if not (separator and text):
            raise UsageError(f"invalid --matrix {argument!r}: expected KEY=A,B, such as model=openai:gpt-5,local")
        if key not in (keys := ["model", *aliases, *program.inputs.properties]):
            raise UsageError(
                f"--matrix `{key}` is not `model`, an alias or an input: {suggest_name(key, keys, 'keys')}"
            )
        is_input = key != "model" and key not in aliases
        values = axes.setdefault(key, [])
        for item in _split_values(text):
            if (value := _parse_input(program, key, item) if is_input else item) in values:
                raise UsageError(f"--matrix `{key}` has the value {item!r} twice")
            if not (is_input or item):
                raise UsageError(f"--matrix `{key}` has an empty model name")
            values.append(value)
    if (count := prod(map(len, axes.values()))) > MAX_VARIANTS:
        raise UsageError(f"--matrix has {count:,} combinations, over the limit of {MAX_VARIANTS}")
    variants = []
    for combination in product(*axes.values()):
        settings = dict(zip(axes, combination, strict=True))
        inputs = {key: value for key, value in settings.items() if key != "model" and key not in aliases}
        overrides = {key: value for key, value in settings.items() if key in aliases}
        variants.append(Variant(settings, inputs, overrides, settings.get("model")))
    return variants


def _split_values(text: str) -> list[str]:
    try:
        return next(csv.reader([text], skipinitialspace=True, strict=True))
    except csv.Error:
        raise UsageError(
            f"invalid --matrix values {text!r}: put one with a comma or newline in double quotes"
        ) from None


def _parse_input(program: Program, name: str, text: str) -> Json:
    value = parse_typed_text(text, program.inputs.properties[name])
    try:
        SchemaValidator(program.inputs.schema | {"required": []}).validate({name: value})
    except ValidationError as error:
        raise UsageError(f"invalid --matrix value: {error}") from None
    return value
