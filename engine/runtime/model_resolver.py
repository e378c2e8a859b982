"""Resolving which model a step calls."""

from collections.abc import Iterator, Mapping

from msgspec import Struct, field
from msgspec.structs import asdict, replace

from engine.language import nodes, walk
from engine.language.diagnostics import find_closest_match, format_names
from engine.language.errors import EngineError
from engine.language.nodes import ModelSpec
from engine.runtime.program import Program


def suggest_provider_prefix(name: str) -> str | None:
    """Return a hint if the unknown model `name` is written `provider/name`."""
    if "/" not in name:
        return None
    return f"did you mean `{name.replace('/', ':', 1)}`? A colon follows the provider, as in `openrouter:{name}`"


def is_alias(name: str) -> bool:
    """Return whether the model name `name` is an alias, as opposed to `provider:name` or `local`."""
    return name != "local" and ":" not in name


def list_model_aliases(program: Program) -> list[str]:
    """Return the aliases that `program` or a machine that it calls declares or uses."""
    machines = [reachable.machine for reachable in program.list_reachable_programs()]
    names = (name for machine in machines for name in (*machine.models, *dict(walk.iter_model_names(machine))))
    return list(dict.fromkeys(filter(is_alias, names)))


class ModelResolver(Struct, frozen=True):
    """Resolves model specs against the default model, the overrides and the aliases that are in scope."""

    default: ModelSpec
    override: str | None = None  # `--model NAME`
    alias_overrides: Mapping[str, str] = field(default_factory=dict)  # `--model ALIAS=NAME`
    aliases: Mapping[str, ModelSpec] = field(default_factory=dict)
    placeholder_model: str | None = None  # for undeclared aliases, in a run that calls no real model

    def enter_machine(self, machine: nodes.MachineDefinition) -> ModelResolver:
        """Return the resolver for the steps of `machine`, with its aliases and default model added."""
        declared_aliases = {
            alias: _replace_model(spec.value, self.alias_overrides.get(alias)) for alias, spec in machine.models.items()
        }
        resolver = replace(self, aliases={**self.aliases, **declared_aliases})
        default = resolver.resolve_spec(machine.model.value) if machine.model else self.default
        if self.override and default.name != self.override:
            default = resolver.resolve_spec(_replace_model(default, self.override))
        return replace(resolver, default=default)

    def resolve_for_step(self, step: nodes.AskStep) -> ModelSpec:
        """Return the resolved model of `step`, or the default model if it names none."""
        return self.resolve_spec(step.model.value) if step.model else self.default

    def resolve_spec(self, spec: ModelSpec, alias_path: tuple[str, ...] = ()) -> ModelSpec:
        """Return `spec` with every alias resolved, including those of its fallbacks.

        `alias_path` holds the aliases that are being resolved. Raises a `model` error for a cyclic or unknown alias.
        """
        if spec.fallback:
            spec = replace(spec, fallback=tuple(self.resolve_spec(fallback, alias_path) for fallback in spec.fallback))
        if spec.name is None:
            return _merge_settings(self.default, spec)
        if not is_alias(spec.name):
            return spec
        if spec.name in alias_path:
            raise EngineError("model", f"the model alias `{spec.name}` refers to itself")
        return _merge_settings(self.resolve_spec(self._look_up_alias(spec.name), (*alias_path, spec.name)), spec)

    def iter_model_specs(self, program: Program, visited: set[Program] | None = None) -> Iterator[ModelSpec]:
        """Yield every model that a run of `program` could call, skipping the called machines in `visited`."""
        visited = {program} if visited is None else visited
        resolver = self.enter_machine(program.machine)
        for step in walk.iter_machine_steps(program.machine):
            if isinstance(step, nodes.AskStep):
                yield resolver.resolve_for_step(step)
        for callee in program.callees.values():
            if isinstance(callee, Program) and callee not in visited:
                visited.add(callee)
                yield from resolver.iter_model_specs(callee, visited)

    def _look_up_alias(self, alias: str) -> ModelSpec:
        if alias in self.aliases:
            return self.aliases[alias]
        if name := self.alias_overrides.get(alias, self.placeholder_model):
            return ModelSpec(name)
        hint = "write `provider:name`, such as `openai:gpt-5`, or `local`"
        if closest_match := find_closest_match(alias, [*self.aliases, "local"]):
            hint = f"did you mean `{closest_match}`?"
        elif provider_hint := suggest_provider_prefix(alias):
            hint = provider_hint
        elif self.aliases:
            hint += f", or an alias: {format_names(self.aliases)}"
        if alias not in (self.override, self.default.name, *self.alias_overrides.values()):
            hint += f"; for an alias that a caller would define, give `--model {alias}=NAME`"
        raise EngineError("model", f"the model `{alias}` names no provider; {hint}")


def _merge_settings(base: ModelSpec, overrides: ModelSpec) -> ModelSpec:
    """Return `base` with every setting that `overrides` sets, except the name."""
    settings = {key: value for key, value in asdict(overrides).items() if key != "name" and value not in (None, ())}
    if overrides.base_url not in (None, base.base_url):
        settings.setdefault("headers", None)  # they may hold credentials for the server of `base`
    return replace(base, **settings)


def _replace_model(spec: ModelSpec, name: str | None) -> ModelSpec:
    """Return `spec` for the model `name`, without the settings specific to the old model, such as its URL and key."""
    if name is None or name == spec.name:
        return spec
    if spec.name is None:
        return replace(spec, name=name)
    return ModelSpec(name=name, temperature=spec.temperature, max_tokens=spec.max_tokens, reasoning=spec.reasoning)
