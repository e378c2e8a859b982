"""Checks of model names and aliases."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from engine.analysis.findings import Findings
from engine.analysis.graphs import find_cyclic_nodes
from engine.language import nodes
from engine.language.diagnostics import Diagnostic, find_closest_match, format_names, suggest_name
from engine.language.errors import EngineError
from engine.language.headers import list_header_secrets
from engine.language.walk import flatten_fallbacks, iter_model_names, iter_model_specs
from engine.runtime.model_resolver import ModelResolver, is_alias, suggest_provider_prefix
from engine.runtime.program import Program

type ParameterLister = Callable[[nodes.ModelSpec], list[str]]


def check_providers(machine: nodes.MachineDefinition, providers: Collection[str], findings: Findings) -> None:
    """Check each `provider:name`, and the secrets that are sent to providers.

    A prefix unlike all `providers` is only a warning: a custom client may accept it.
    """
    _check_header_secrets(machine, findings)
    for name, position in iter_model_names(machine):
        provider, separator, model = name.partition(":")
        if not separator or (provider in providers and model.strip()):
            continue
        message = f"there is no provider `{provider}`"
        if provider in providers:
            findings.add_error(position, "unknown-model", f"`{name}` names no model", f"write `{provider}:NAME`")
        elif closest := find_closest_match(provider, providers):
            findings.add_error(position, "unknown-model", message, f"did you mean `{closest}`?")
        else:
            hint = f"the providers are {format_names(providers)}; any other needs a custom model client"
            findings.add_warning(position, "unset-model", message, hint)


def _check_header_secrets(machine: nodes.MachineDefinition, findings: Findings) -> None:
    """Report each secret that a model's `headers` reference and `machine` does not declare."""
    for spec, position in iter_model_specs(machine):
        for name in list_header_secrets(spec):
            if name not in machine.secrets:
                message = f"the secret `{name}` in `headers` is not declared"
                findings.add_error(position, "unknown-secret", message, f"declare it: `secrets: [{name}]`")


def check_sampling_parameters(
    machine: nodes.MachineDefinition, list_unsupported_parameters: ParameterLister, findings: Findings
) -> None:
    """Warn about each model of `machine` that sets a sampling parameter which its provider rejects."""
    with suppress(EngineError):  # `check_aliases` reports a circular alias
        resolver = ModelResolver(nodes.ModelSpec("local"), placeholder_model="local").enter_machine(machine)
        for spec, position in iter_model_specs(machine):
            resolved = resolver.resolve_spec(spec)
            # An inherited parameter is reported where it is set.
            if parameters := list_unsupported_parameters(replace(spec, name=resolved.name, api=resolved.api)):
                message = f"`{resolved.name}` does not support {format_names(parameters)}, which is not sent"
                findings.add_warning(
                    position, "no-effect", message, "remove it: Anthropic's API rejects it for every model"
                )


def check_aliases(program: Program, programs: list[Program], findings: Findings) -> None:
    """Report aliases of `program` that are circular, or that none of its callers among `programs` defines.

    A machine with no `models` is skipped, since a caller outside `programs` may define its aliases.
    """
    local_aliases = program.machine.models
    if not local_aliases:
        return
    callers = [caller for caller in programs if program in caller.list_reachable_programs()]
    defined_aliases = dict.fromkeys(alias for caller in callers for alias in caller.machine.models)
    for name, position in iter_model_names(program.machine):
        if is_alias(name) and name not in defined_aliases:
            hint = f"{suggest_name(name, defined_aliases, 'aliases')} (any other model is written `provider:name`)"
            hint = suggest_provider_prefix(name) or hint
            findings.add_error(position, "unknown-model", f"there is no model alias `{name}`", hint)
    references = {alias: _list_referenced_aliases(spec.value) for alias, spec in local_aliases.items()}
    for alias in find_cyclic_nodes(references):
        message = f"the model alias `{alias}` is circular"
        findings.add_error(local_aliases[alias].position, "unknown-model", message, "set it to a `provider:name`")


def _list_referenced_aliases(model: nodes.ModelSpec) -> list[str]:
    return [spec.name for spec in flatten_fallbacks(model) if spec.name and is_alias(spec.name)]


def find_undefined_aliases(programs: Iterable[Program]) -> list[Diagnostic]:
    """Return warnings for the aliases that no caller among `programs` defines, so that only `--model` can."""
    machines: dict[Path, nodes.MachineDefinition] = {}
    aliases_by_path: defaultdict[Path, set[str]] = defaultdict(set)
    for caller in dict.fromkeys(program for root in programs for program in root.list_reachable_programs()):
        machines[caller.machine.path] = caller.machine
        if caller.machine.models:
            for callee in caller.list_reachable_programs():
                aliases_by_path[callee.machine.path].update(caller.machine.models)
    warnings = []
    for path, machine in machines.items():
        for name, position in iter_model_names(machine):
            if is_alias(name) and name not in aliases_by_path[path]:
                hint = suggest_provider_prefix(name) or _suggest_alias(name, aliases_by_path[path])
                warnings.append(Diagnostic(position, "warning", "unset-model", f"no model is named `{name}`", hint))
    return warnings


def _suggest_alias(name: str, aliases: set[str]) -> str:
    if closest := find_closest_match(name, [*aliases, "local"]):
        return f"did you mean `{closest}`?"
    return f"write a model as `provider:name`; an alias needs `models`, here or in a caller, or `--model {name}=NAME`"
