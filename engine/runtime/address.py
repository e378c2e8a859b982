"""Building and parsing effect addresses.

An address identifies one effect in a run. It is derived from the effect's position in the machine, never from timing.
The ledger stores addresses, so their syntax must not change.

    explore[3]/reason#0.1!approve

| Syntax | Meaning |
|---|---|
| `KEY` | a step, by its `Step.key` |
| `KEY/` | the branches of a `parallel` step, or the body of a flow or a called machine |
| `KEY[I]/` | iteration I of a loop, from 0 |
| `KEY~N/KEY` | attempt N of a retried step, from 2 |
| `#I` | request I of an `ask` or `ask_person` step, from 0 |
| `.I` | tool call I in the response to that request, from 0 |
| `!NAME` | an auxiliary effect, such as an approval or a timeout |

An address that ends in `/` is a prefix: step keys are appended to it. The run's own address is the empty string.
"""

import re
from collections.abc import Iterator

AUTHORIZATION_SUFFIX = "!permit"
APPROVAL_SUFFIX = "!approve"
REPEAT_SUFFIX = "!repeat"
FORK_SUFFIX = "!fork"
TIME_BUDGET_SUFFIX = "!time"
TIMEOUT_SUFFIX = "!timeout"
RETRY_DELAY_SUFFIX = "!delay"
CLOCK_SUFFIX = "!clock"
YIELD_SUFFIX = "!breath"
CALL_DEADLINE_SUFFIX = "!checkcall"
ITERATION_DEADLINE_SUFFIX = "!checkiteration"
INPUTS_VALIDATION_SUFFIX = "!inputs"
OUTPUTS_VALIDATION_SUFFIX = "!outputs"
RETURNS_VALIDATION_SUFFIX = "!returns"
LIST_TOOLS_SUFFIX = "!tools"
CONVERSATION_VERSION_SUFFIX = "!find"
READ_CONVERSATION_SUFFIX = "!read"
EXAMPLES_SUFFIX = "!examples"
_ATTACHMENT_SUFFIX = "!attach"

ROOT_ADDRESS = ""
RUN_TIME_BUDGET_ADDRESS = ROOT_ADDRESS + TIME_BUDGET_SUFFIX

_ATTEMPT_NUMBER = re.compile(r"~\d+/")
_ITERATION_INDEX = re.compile(r"\[\d+\](?=/)")
_ATTEMPT_SEGMENT = re.compile(r"[^/]*~\d+/")
_MODEL_TOOL_CALL_SUFFIX = re.compile(r"#\d+\.\d+")
_REPETITION_NUMBER = re.compile(r"[\[#~]\d+")
_ATTEMPT_AND_ITERATION = re.compile(r"(?:~(\d+)/(?:[^/#!]*?(?=\[\d+\]/))?)?(?:\[(\d+)\]/)?")
_EFFECT_SUFFIXES = re.compile(r"(#\d+(\.\d+)?)?(![a-z]+\d*)*$")
_KEY_CHARACTER = re.compile(r"[\w-]")


# Building


def build_child_prefix(step_address: str) -> str:
    """Return the prefix for the steps of a `parallel` step, a flow or a called machine."""
    return f"{step_address}/"


def build_iteration_prefix(step_address: str, index: int) -> str:
    """Return the prefix for the steps of iteration `index` of the loop at `step_address`."""
    return f"{step_address}[{index}]/"


def build_attempt_prefix(step_address: str, attempt_number: int) -> str:
    """Return the prefix under which the step at `step_address` is retried. The first attempt has no prefix."""
    return f"{step_address}~{attempt_number}/"


def build_permission_addresses(call_address: str) -> list[str]:
    """Return the addresses of the authorization and the approval of the call at `call_address`."""
    return [call_address + AUTHORIZATION_SUFFIX, call_address + APPROVAL_SUFFIX]


def format_authorization_suffix(edit_number: int) -> str:
    """Return the suffix of a call's address for authorizing it after edit `edit_number`, or unedited if that is 0."""
    return f"{AUTHORIZATION_SUFFIX}{edit_number or ''}"


def format_approval_suffix(rejection_count: int) -> str:
    """Return the suffix of a call's address for its approval after `rejection_count` edits were rejected."""
    return f"{APPROVAL_SUFFIX}{rejection_count or ''}"


def format_request_suffix(index: int) -> str:
    """Return the suffix of a step's address for its request `index` to a model or a user."""
    return f"#{index}"


def format_tool_call_suffix(index: int) -> str:
    """Return the suffix of a model request's address for tool call `index` of its response."""
    return f".{index}"


def format_list_tools_suffix(index: int) -> str:
    """Return the suffix of an `ask` step's address for listing the MCP tools of entry `index` of its `tools`."""
    return f"{LIST_TOOLS_SUFFIX}{index}"


def format_attachment_suffix(index: int) -> str:
    """Return the suffix of an `ask` step's address for reading its attachment `index`."""
    return f"{_ATTACHMENT_SUFFIX}{index}"


def format_inbox_suffix(index: int) -> str:
    """Return the suffix of a model request's address for read `index` of the inbox before it."""
    return f"!inbox{index}"


def format_unfinished_turn_suffix(name: str) -> str:
    """Return the suffix of the run's address for saving its unfinished turn of the conversation `name`."""
    return f"!unfinished({name})"


def format_save_conversation_suffix(name: str) -> str:
    """Return the suffix of the run's address for saving the conversation `name`."""
    return f"!save({name})"


# Parsing


def is_within(address: str, step_address: str) -> bool:
    """Return whether `address` is `step_address` or lies inside that step."""
    if step_address == ROOT_ADDRESS:
        return True
    return address.startswith(step_address) and not _KEY_CHARACTER.match(address, len(step_address))


def is_attachment_address(address: str) -> bool:
    """Return whether the effect at `address` belongs to reading an attachment."""
    return _ATTACHMENT_SUFFIX in address


def is_examples_address(address: str) -> bool:
    """Return whether the effect at `address` ranks the `examples` of an `ask` step."""
    return address.endswith(EXAMPLES_SUFFIX)


def is_model_tool_call_address(address: str) -> bool:
    """Return whether `address`, which lies inside an `ask` step, belongs to a tool call that the model made."""
    return "." in address.rpartition("#")[2]


def get_ask_address(request_address: str) -> str:
    """Return the address of the step that made the request at `request_address`, or "" if it is not a request."""
    return request_address.rpartition("#")[0]


def get_iteration_indexes(address: str) -> str:
    """Return the iteration indexes of the loops that enclose `address`, outermost first, as in `[2][0]`."""
    return "".join(_ITERATION_INDEX.findall(address))


def iter_enclosing_iterations(address: str) -> Iterator[tuple[str, int]]:
    """Yield the address and the iteration index of each loop that encloses `address`."""
    return ((address[: match.start()], int(match[0][1:-1])) for match in _ITERATION_INDEX.finditer(address))


def get_first_attempt_address(address: str) -> str:
    """Return the address that the effect at `address` has in the first attempt of every enclosing step."""
    return _ATTEMPT_SEGMENT.sub("", address) if "~" in address else address


def is_in_earlier_attempt(address: str, current_address: str, start: int = 0) -> bool:
    """Return whether `address` lies in an earlier attempt of a step that `current_address` is retrying.

    Only the retries after the first `start` characters of `current_address` count.
    """
    return any(
        is_within(address, current_address[: match.start()]) and not address.startswith(current_address[: match.end()])
        for match in _ATTEMPT_NUMBER.finditer(current_address, start)
    )


def get_call_site_key(address: str) -> str:
    """Return a key that is equal for one call in all attempts, and for all the tool calls of one agent."""
    return _MODEL_TOOL_CALL_SUFFIX.sub("", get_first_attempt_address(address))


def parse_attempt_and_iteration(address: str, step_address: str) -> tuple[int | None, int | None]:
    """Return the attempt number and the iteration index of the step at `step_address` that `address` belongs to.

    The attempt number is None in the first attempt, and the index is None outside an iteration.
    """
    if step_address == ROOT_ADDRESS or not (match := _ATTEMPT_AND_ITERATION.match(address, len(step_address))):
        return None, None
    attempt_number, index = (int(digits) if digits else None for digits in match.groups())
    return attempt_number, index


def iter_segment_keys(address: str) -> Iterator[str]:
    """Yield the `/`-separated segments of `address`, outermost first, without their `#`, `.` and `!` suffixes."""
    return (_EFFECT_SUFFIXES.sub("", segment) for segment in address.split("/"))


def strip_attempt_numbers(address: str) -> str:
    """Return a key that is equal for addresses that differ only in their attempt numbers."""
    return _ATTEMPT_NUMBER.sub("~/", address)


def strip_repetition_numbers(address: str) -> str:
    """Return a key that is equal for addresses that differ only in iteration, request and attempt numbers."""
    return _REPETITION_NUMBER.sub("", address)
