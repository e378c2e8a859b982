"""What the earlier attempts of a retried step have done, so that a later attempt does not do it again.

The state is derived only from effect results, so a replay rebuilds it, and it needs no ledger.
"""

import json
from collections import defaultdict, deque
from collections.abc import Sequence

from msgspec import Struct, field

from engine.language.values import Json, json_equals, to_json
from engine.runtime.address import build_iteration_prefix, is_in_earlier_attempt
from engine.runtime.agent.turn import HandoffTarget
from engine.runtime.model import Message
from engine.runtime.tool import Arguments


class CompletedCall(Struct, frozen=True):
    """A non-idempotent call that succeeded."""

    arguments: Arguments
    output: Json


class CallSite(Struct):
    """The non-idempotent calls that were made at one position of a machine, over all attempts."""

    completed_calls: list[CompletedCall] = []
    is_unconfirmed: bool = False  # the latest call started, and neither succeeded nor reported a failure

    def find_completed_call(self, arguments: Arguments) -> CompletedCall | None:
        """Return the call that succeeded with `arguments`, if any."""
        return next((call for call in self.completed_calls if json_equals(call.arguments, arguments)), None)


class AttemptLog(Struct):
    """The state that the attempts of a step share. Its keys are addresses that are equal in all attempts."""

    call_sites: dict[str, CallSite] = {}
    loop_items: dict[str, list[str]] = {}  # for each `for_each`, the JSON of the item that each index was given to
    agents: dict[str, AgentProgress] = {}
    # The tools that an agent called before it restarted with another prompt, so that positions are not comparable.
    superseded_tools: frozenset[str] = frozenset()
    parent: AttemptLog | None = None  # of the step that encloses an agent
    called_tools: set[str] = set()  # the non-idempotent tools that were called here, or by an agent inside
    agent_key: str = ""  # of this log's agent in `parent`
    latest_addresses: dict[str, str] = {}  # where each call site and agent was last reached
    callers: dict[str, set[str]] = {}  # by fingerprint: the call sites and agents whose call may have taken effect

    def add_called_tool(self, name: str) -> None:
        """Record here and in every enclosing log that the non-idempotent tool `name` was called."""
        self.called_tools.add(name)
        if self.parent:
            self.parent.add_called_tool(name)

    def add_caller(self, fingerprint: str, key: str) -> None:
        """Record here and in every enclosing log that the call site or agent `key` made the call `fingerprint`."""
        self.callers.setdefault(fingerprint, set()).add(key)
        if self.parent:
            self.parent.add_caller(fingerprint, self.agent_key)

    def get_doubt_reason(self, site: CallSite, name: str, fingerprint: str, address: str) -> str | None:
        """Return why a new call of the tool `name` at `site` could repeat an effect, or None if it cannot."""
        if site.is_unconfirmed:
            return "an earlier attempt started this call, and its outcome is unknown"
        if site.completed_calls:
            return "an earlier attempt completed this call with other arguments"
        if self._is_superseded(name):
            return "the agent called this tool in an earlier attempt, under another prompt"
        if "~" in address and self._is_called_on_abandoned_path(fingerprint, address):
            return "another step made this call with the same arguments in an earlier attempt"
        return None

    def _is_called_on_abandoned_path(self, fingerprint: str, address: str) -> bool:
        """Return whether a step made the call `fingerprint`, and the attempt at `address` has not reached that step."""
        # An agent that continues does not pass through its earlier turns, so only the retries inside it count.
        start = len(self.parent.latest_addresses[self.agent_key]) if self.parent else 0
        caller_addresses = (self.latest_addresses[key] for key in self.callers.get(fingerprint, ()))
        if any(is_in_earlier_attempt(caller_address, address, start) for caller_address in caller_addresses):
            return True
        return self.parent is not None and self.parent._is_called_on_abandoned_path(fingerprint, address)

    def _is_superseded(self, name: str) -> bool:
        return name in self.superseded_tools or (self.parent is not None and self.parent._is_superseded(name))


class AgentCheckpoint(Struct, frozen=True):
    """The state of an agent loop before or after the tool calls of a turn."""

    history: tuple[Message, ...]  # ends with an assistant message if the calls are not complete
    task: Message
    request_count: int
    turn_count: int
    repeat_counts: dict[str, int]
    stop_reason: str | None
    handoff: HandoffTarget | None


class AgentProgress(Struct):
    """How far the earlier attempts of an `ask` step with tools got under `prompts`."""

    prompts: tuple[str | None, Message]  # the system prompt and the task
    log: AttemptLog  # of the agent's tool calls
    checkpoint: AgentCheckpoint | None = None
    output: Json = None  # of an agent that finished
    target_outputs: dict[str, Json] = {}  # what it then added to `steps` for its hand-off targets


class RetryState(Struct, frozen=True):
    """The `log` of the outermost retried step, and the mapping from the current addresses to its keys."""

    log: AttemptLog = field(default_factory=AttemptLog)
    address_prefix: str = ""
    key_prefix: str = ""  # replaces `address_prefix` in a key
    item_key: str = ""  # the key prefix of the innermost `for_each` iteration

    def get_key(self, address: str) -> str:
        """Return the key in `log` for `address`."""
        return self.key_prefix + address.removeprefix(self.address_prefix)

    def enter_attempt(self, attempt_prefix: str, first_attempt_prefix: str) -> RetryState:
        """Return the state for an attempt under `attempt_prefix`, whose keys are those of the first attempt."""
        return RetryState(self.log, attempt_prefix, self.get_key(first_attempt_prefix), self.item_key)

    def get_call_site(self, address: str) -> CallSite:
        """Return the site of the call at `address`, creating it if necessary."""
        key = self.get_key(address)
        self.log.latest_addresses[key] = address
        return self.log.call_sites.setdefault(key, CallSite())

    def compute_fingerprint(self, name: str, arguments: Arguments) -> str:
        """Return a key that is equal for equal calls of the tool `name`, unless they are for different loop items."""
        return json.dumps([self.item_key, name, arguments], sort_keys=True)

    def get_agent_progress(self, step_address: str, prompts: tuple[str | None, Message]) -> AgentProgress:
        """Return the progress of the agent at `step_address`.

        The agent starts again if its `prompts` have changed, or if it finished without a non-idempotent call.
        """
        key = self.get_key(step_address)
        self.log.latest_addresses[key] = step_address
        progress = self.log.agents.get(key)
        if progress and progress.prompts == prompts and (progress.output is None or progress.log.called_tools):
            return progress
        superseded_tools = progress.log.superseded_tools | progress.log.called_tools if progress else frozenset()
        log = AttemptLog(superseded_tools=superseded_tools, parent=self.log, agent_key=key)
        self.log.agents[key] = AgentProgress(prompts, log)
        return self.log.agents[key]

    def enter_iterations(self, step_address: str, items: Sequence[Json]) -> list[RetryState]:
        """Return the state for each of the `items` of the `for_each` at `step_address`.

        An item keeps the keys that it had in earlier attempts, even if the list has since been reordered or shortened.
        """
        key = self.get_key(step_address)
        indexes = _assign_indexes(self.log.loop_items.setdefault(key, []), list(map(to_json, items)))
        item_keys = (build_iteration_prefix(key, index) for index in indexes)
        return [
            RetryState(self.log, build_iteration_prefix(step_address, position), item_key, item_key)
            for position, item_key in enumerate(item_keys)
        ]


def _assign_indexes(known_items: list[str], items: Sequence[str]) -> list[int]:
    """Return an index into `known_items` for each of `items`, and append the items that are new.

    An item with no equal takes over the index of its position if that is free: it may be the same item, modified.
    """
    free_indexes: defaultdict[str, deque[int]] = defaultdict(deque)
    for index, item in enumerate(known_items):
        free_indexes[item].append(index)
    matches = [free_indexes[item].popleft() if free_indexes[item] else None for item in items]
    unmatched_indexes = set(range(len(known_items))).difference(matches)
    indexes = []
    for position, (item, match) in enumerate(zip(items, matches, strict=True)):
        if match is not None:
            indexes.append(match)
        elif position in unmatched_indexes:
            indexes.append(position)
        else:
            indexes.append(len(known_items))
            known_items.append(item)
    return indexes
