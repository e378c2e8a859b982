"""Python functions as tools."""

import asyncio
import inspect
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from functools import partial
from pathlib import Path
from types import CoroutineType
from typing import Any

from msgspec.structs import replace

from engine.language import limits
from engine.language.errors import EngineError
from engine.language.validation import SchemaValidator, ValidationError
from engine.language.values import Json
from engine.runtime.tool import (
    Arguments,
    InvalidToolResultError,
    Tool,
    ToolContext,
    ToolMetadata,
    get_standard_tool_metadata,
)
from engine.tools.context import create_context
from engine.tools.json_values import serialize_value
from engine.tools.references import UnresolvedToolError, describe_error, import_object
from engine.tools.shared_loop import is_shared_loop_enabled, run_on_shared_loop
from engine.tools.thread_pool import run_in_thread
lazy from engine.tools.signatures import ToolSignature

_PLAIN_TYPES = frozenset((dict, list, str, int, float, bool, type(None)))


def load_python_tool(reference: str, directory: Path, code_files: set[Path] | None = None) -> Tool:
    """Return the tool for `./file.py:function`, relative to `directory`, or for `package.module:function`.

    `function` may be a dotted path. The local files that the module can import are added to `code_files`. Raises
    `UnresolvedToolError` if the function cannot be imported or its signature is unsupported.
    """
    function = import_object(reference, directory, set() if code_files is None else code_files, "function")
    name = reference.rpartition(":")[2].rpartition(".")[2]
    try:
        cancellable = _is_async_function(function)  # any other runs in a thread, which cannot be stopped
        if metadata := get_standard_tool_metadata(function):
            metadata = replace(metadata, cancellable=cancellable)
            standard_call = partial(_call_standard_tool, _ToolFunction(name, function, serialize_value), metadata)
            return Tool(name, "", SchemaValidator({"type": "object"}), None, standard_call, metadata)
        signature = ToolSignature(function)
    except Exception as error:  # evaluating an annotation executes the user's code
        reason = error if type(error) is TypeError else describe_error(error)
        hint = "annotate its parameters with JSON types, dataclasses, TypedDicts, enums or pydantic models"
        raise UnresolvedToolError(f"`{name}` cannot be used as a tool: {reason}", hint) from None
    call = partial(_call_user_tool, _ToolFunction(name, function, signature.serialize_result), signature)
    metadata = ToolMetadata(cancellable=cancellable, deps_type=signature.deps_type)
    return Tool(name, signature.description, signature.inputs, signature.outputs, call, metadata)


def _is_async_function(function: Callable[..., Any]) -> bool:
    candidates = (function, type(function).__call__)
    return any(inspect.iscoroutinefunction(item) or inspect.isasyncgenfunction(item) for item in candidates)


def _is_asynchronous(result: object) -> bool:
    return type(result) is CoroutineType or isinstance(result, (Awaitable, AsyncIterator))


class _ToolFunction:
    """Calls a sync or async function or generator, and converts its result to JSON and its exceptions to errors."""

    def __init__(self, name: str, function: Callable[..., Any], serialize: Callable[[Any], tuple[Json, int]]) -> None:
        self.name = name
        self._function = function
        self._serialize = serialize
        self._is_async = _is_async_function(function)

    async def call(self, args: tuple[object, ...], kwargs: dict[str, Any], use_shared_loop: bool = False) -> Json:
        if self._is_async:
            result = self._call_function(args, kwargs)
        else:
            result = await run_in_thread(self._call_function, args, kwargs)
        if not _is_asynchronous(result):
            return result
        return await (run_on_shared_loop(self._await_result(result)) if use_shared_loop else self._await_result(result))

    def _call_function(self, args: tuple[object, ...], kwargs: dict[str, Any]) -> Any:
        """Return the function's result as JSON, or unchanged if it is asynchronous."""
        try:
            result = self._function(*args, **kwargs)
            return result if _is_asynchronous(result) else self._convert_result(result)
        except EngineError, KeyboardInterrupt:
            raise
        except BaseException as error:
            raise _build_tool_error(self.name, error) from error

    async def _await_result(self, result: Any) -> Json:
        try:
            if type(result) is CoroutineType or isinstance(result, Awaitable):
                result = await result
            if type(result) in _PLAIN_TYPES:  # the common case, which skips the slower abstract class checks
                return self._serialize_within_limit(result, 0)[0]
            if not isinstance(result, AsyncIterator):
                return self._convert_result(result)
            items: list[Json] = []
            byte_count = 0
            async for item in result:
                byte_count = self._append_item(items, item, byte_count)
            return items
        except EngineError, KeyboardInterrupt:
            raise
        except BaseException as error:
            if _is_cancellation(error):
                raise
            raise _build_tool_error(self.name, error) from error

    def _convert_result(self, result: object) -> Json:
        if not isinstance(result, Iterator):
            return self._serialize_within_limit(result, 0)[0]
        items: list[Json] = []
        byte_count = 0
        for item in result:
            byte_count = self._append_item(items, item, byte_count)
        return items

    def _append_item(self, items: list[Json], item: object, byte_count: int) -> int:
        """Append `item` as JSON and return the new size, so that an endless generator stops at the limit."""
        converted, byte_count = self._serialize_within_limit([item], byte_count)
        items += converted
        return byte_count - 1  # a comma replaces the two brackets

    def _serialize_within_limit(self, result: object, byte_count: int) -> tuple[Json, int]:
        try:
            converted, size = self._serialize(result)
        except Exception as error:
            message = f"`{self.name}` ran, but what it returned is not JSON: {describe_error(error)}"
            raise InvalidToolResultError(message) from error
        if byte_count + size > limits.TOOL_OUTPUT_BYTES:
            limit = f"{limits.TOOL_OUTPUT_BYTES // limits.MIB} MiB"
            raise InvalidToolResultError(f"`{self.name}` returned more than the limit of {limit}")
        return converted, byte_count + size


async def _call_user_tool(
    function: _ToolFunction, signature: ToolSignature, tool_context: ToolContext, arguments: Arguments
) -> Json:
    try:
        converted_arguments = signature.convert_arguments(arguments)
    except ValidationError as error:
        raise EngineError("input", f"bad input for `{function.name}`: {error}") from None
    except KeyboardInterrupt:
        raise
    except BaseException as error:  # from one of the user's validators
        raise _build_tool_error(function.name, error) from error
    if signature.context_parameter:
        context = create_context(function.name, signature.deps_type, tool_context)
        converted_arguments = converted_arguments | {signature.context_parameter: context}
    result = await function.call((), converted_arguments, is_shared_loop_enabled())
    return result if type(result) is dict else {"result": result}


async def _call_standard_tool(
    function: _ToolFunction, metadata: ToolMetadata, context: ToolContext, arguments: Arguments
) -> Json:
    output = await function.call((context,), arguments)
    if metadata.validate_output:
        metadata.validate_output(arguments, output)
    return output


def _is_cancellation(error: BaseException) -> bool:
    """Return whether `error` ends the call from outside, as opposed to being raised by the function."""
    if isinstance(error, GeneratorExit):  # `close` raises it in the catching frame, so the traceback has no other
        return not (error.__traceback__ and error.__traceback__.tb_next)
    task = asyncio.current_task()
    return isinstance(error, asyncio.CancelledError) and task is not None and task.cancelling() > 0


def _build_tool_error(name: str, error: BaseException) -> EngineError:
    return EngineError("tool", f"`{name}` raised {describe_error(error)}")
