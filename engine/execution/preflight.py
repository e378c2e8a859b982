"""Checking, before a run starts, that every model that it could call is configured."""

import asyncio
from collections.abc import AsyncGenerator

from engine.execution.options import CUSTOM_MODEL_PREFIX, RunOptions
from engine.execution.plan import resolve_budget, restore_model_resolver
from engine.language.errors import EngineError, UsageError
from engine.language.nodes import Budget
from engine.ledger.records import RunConfig
from engine.models import ProviderRouter
from engine.models.custom_client import CustomClientAdapter
from engine.runtime.budget import merge_budgets
from engine.runtime.model_client import ModelBackend
from engine.runtime.model_resolver import ModelResolver
from engine.runtime.program import Program
from engine.tools.shared_loop import is_temporary_loop

_providers_by_loop: dict[asyncio.AbstractEventLoop, tuple[ProviderRouter, AsyncGenerator[None]]] = {}


async def preflight_models(
    program: Program, config: RunConfig, options: RunOptions, shared_budget: Budget | None = None
) -> ModelBackend:
    """Return the model backend for a run with `config`, as `prepare_model_client` does."""
    if missing_names := sorted(set(config.sdk_clients) - set(options.get("clients", {}))):
        # Without the client, the history would be sent to the provider's default host.
        raise UsageError(f"this run uses an SDK client for {', '.join(missing_names)}; pass it in `clients` again")
    budget = merge_budgets(resolve_budget(program, config), shared_budget)
    return await prepare_model_client(program, restore_model_resolver(config), budget, options)


async def prepare_model_client(
    program: Program, resolver: ModelResolver, budget: Budget, options: RunOptions
) -> ModelBackend:
    """Return the caller's `ModelClient`, or else the providers.

    Raises `UsageError` if a model that `program` could call is not configured, or has no price under a cost budget.
    """
    if (client := options.get("model")) and not isinstance(client, str):
        return CustomClientAdapter(client)
    providers = await get_shared_providers()
    if sdk_clients := options.get("clients"):
        providers = providers.bind_sdk_clients(sdk_clients, keep_alive=not is_temporary_loop.get())
    try:
        for spec in resolver.iter_model_specs(program):
            model = resolver.resolve_spec(spec)
            if (model.name or "").startswith(CUSTOM_MODEL_PREFIX):
                raise UsageError(f"this run uses a custom model client ({model.name}); pass it, or a model name, again")
            providers.validate_model(model)
            if budget.cost is not None and not providers.is_priced(model):
                raise UsageError(
                    f"the run has a `cost` budget, but {model.name} has no known price;"
                    " set its `price`, or limit `tokens` instead"
                )
            await providers.verify_credentials(model)
    except EngineError as error:
        raise UsageError(error.message) from None
    return providers


async def get_shared_providers() -> ProviderRouter:
    """Return the running event loop's providers. Its runs share their connections, which close with the loop."""
    loop = asyncio.get_running_loop()

    async def close_with_loop(providers: ProviderRouter) -> AsyncGenerator[None]:
        try:
            yield  # asyncio closes every open generator at loop shutdown, and has no other shutdown hook
        finally:
            del _providers_by_loop[loop]
            await providers.aclose()

    if loop not in _providers_by_loop:
        providers = ProviderRouter()
        finalizer = close_with_loop(providers)
        _providers_by_loop[loop] = providers, finalizer
        await anext(finalizer)
    return _providers_by_loop[loop][0]


async def close_shared_providers() -> None:
    """Close the running event loop's providers, for a loop that stops without shutting down."""
    if entry := _providers_by_loop.get(asyncio.get_running_loop()):
        await entry[1].aclose()
