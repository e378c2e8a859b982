"""Report the installation and the configured providers. With --model, send it three small test requests."""

import argparse
import asyncio
import os
import platform
import sys
from collections.abc import Callable
from contextlib import aclosing
from pathlib import Path

import msgspec
from msgspec import Struct

from engine.cli import EXIT_FAILURE, EXIT_SUCCESS
from engine.cli.environment import apply_dotenv, find_dotenv
from engine.cli.terminal.output import print_json, print_message
from engine.language.errors import UsageError
from engine.language.extras import MODULES_BY_EXTRA, find_missing_module
from engine.language.nodes import ModelSpec
from engine.language.version import VERSION
from engine.models import ProviderRouter
from engine.models.endpoints import resolve_authenticated_endpoint
from engine.models.probes import ProbeResult, run_probes
from engine.models.profiles import PROFILES
from engine.models.proxies import read_proxy_schemes
from engine.runtime.bubblewrap import SandboxUnavailableError, find_bubblewrap
from engine.runtime.model_resolver import ModelResolver, is_alias
from engine.runtime.redaction.redactor import Redactor
lazy from engine import api


class ProviderStatus(Struct, frozen=True):
    """Whether a provider has its settings. `detail` names variables, and never contains a credential."""

    name: str
    configured: bool
    detail: str


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `engine doctor` to `parser`."""
    parser.add_argument("file", type=Path, nargs="?", metavar="FILE", help="use this machine's .env and model settings")
    parser.add_argument("--model", metavar="NAME", help="the model to test: provider:name, or an alias in FILE")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


def run_command(arguments: argparse.Namespace) -> int:
    """Execute `engine doctor`, and return its exit code."""
    machine_file = arguments.file or Path("machine.yaml")  # only its directory matters for the `.env`
    with apply_dotenv(machine_file):
        spec, redactor = _resolve_model(arguments.file, arguments.model)
        installation = _describe_installation(find_dotenv(machine_file))
        providers = [_get_provider_status(name) for name in PROFILES]
        if not arguments.json:
            _print_configuration(installation, providers)
        on_result = (lambda _: None) if arguments.json else _print_probe_result
        results = asyncio.run(_probe_model(spec, redactor, on_result)) if spec else []
    if arguments.json:
        print_json(msgspec.to_builtins({**installation, "providers": providers, "probes": results}))
    return EXIT_SUCCESS if all(result.passed for result in results) else EXIT_FAILURE


def _resolve_model(machine_file: Path | None, name: str | None) -> tuple[ModelSpec | None, Redactor]:
    """Return the model to test, with its settings in `machine_file` and without fallbacks, and a redactor for it."""
    resolver = ModelResolver(ModelSpec(name))
    redactor = Redactor.from_environment((), os.environ)
    if machine_file:
        linked = api.load(machine_file).linked_program
        resolver = resolver.enter_machine(linked.program.machine)
        redactor = Redactor.from_available_variables(linked.secret_names, os.environ, linked.api_key_variables)
    if name is None:
        return None, redactor
    if is_alias(name) and name not in resolver.aliases:
        raise UsageError(f"invalid model name `{name}`: expected `provider:name`, `local`, or an alias in FILE")
    declared_specs = (spec for spec in (resolver.default, *resolver.aliases.values()) if spec.name == name)
    spec = resolver.resolve_spec(next(declared_specs, ModelSpec(name)))
    return msgspec.structs.replace(spec, fallback=()), redactor


def _describe_installation(dotenv_file: Path | None) -> dict[str, str | list[str]]:
    installed_extras = [extra for extra in MODULES_BY_EXTRA if not find_missing_module(extra)]
    return {
        "engine": VERSION,
        "python": f"{platform.python_version()} ({sys.executable})",
        "platform": platform.platform(),
        "extras": installed_extras,
        "missing_extras": [extra for extra in MODULES_BY_EXTRA if extra not in installed_extras],
        "dotenv": str(dotenv_file or ""),
        "proxies": [f"{variable} ({scheme})" for variable, scheme in read_proxy_schemes().items()],
        "sandbox": _describe_sandbox(),
        "default_model": os.environ.get("ENGINE_MODEL") or "local",
    }


def _describe_sandbox() -> str:
    try:
        return find_bubblewrap()
    except SandboxUnavailableError as error:
        return f"none: {error}"


def _get_provider_status(provider: str) -> ProviderStatus:
    """Resolve the provider's settings as a run would, without network access."""
    model_name = f"{provider}:MODEL"
    try:
        endpoint = resolve_authenticated_endpoint(ModelSpec(model_name))
    except UsageError as error:
        return ProviderStatus(provider, False, error.message.removeprefix(f"`{model_name}` "))
    if endpoint.key:
        authentication = f"the key in {endpoint.key_variable}"
    else:
        authentication = "the cloud credential chain" if endpoint.credentials else "no key"
    return ProviderStatus(provider, True, f"{endpoint.host}, with {authentication}")


async def _probe_model(
    spec: ModelSpec, redactor: Redactor, on_result: Callable[[ProbeResult], None]
) -> list[ProbeResult]:
    results = []
    async with aclosing(ProviderRouter()) as router:
        router.validate_model(spec)
        await router.verify_credentials(spec)
        async for result in run_probes(router, spec):
            results.append(redactor.redact(result))
            on_result(results[-1])
    return results


def _print_configuration(installation: dict[str, str | list[str]], providers: list[ProviderStatus]) -> None:
    for name, value in installation.items():
        text = value if isinstance(value, str) else ", ".join(value)
        print_message(f"{name.replace('_', ' '):16}{text or 'none'}", stream=sys.stdout)
    print()
    for provider in providers:
        print_message(f"{provider.name:16}{provider.detail}", "green" if provider.configured else "dim", sys.stdout)
    print(flush=True)


def _print_probe_result(result: ProbeResult) -> None:
    status, style = ("passed", "green") if result.passed else ("FAILED", "red")
    print_message(f"{result.name:16}{status}: {result.detail}", style, sys.stdout)
    for warning in result.warnings:
        print_message(f"{'':16}warning: {warning}", "yellow", sys.stdout)
    sys.stdout.flush()
