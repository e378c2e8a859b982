"""The capability rules that apply to a machine's tool calls."""

from collections.abc import Collection, Mapping

from msgspec import Struct

from engine.language.errors import EngineError
from engine.language.nodes import Capability, PermissionRule, SandboxGrant

DEFAULT_RULES: frozendict[Capability, PermissionRule] = frozendict(
    {"read": "allow", "write": "ask", "shell": "ask", "http": "ask", "mcp": "ask"}
)


class Permissions(Struct, frozen=True):
    """Per capability, the rules of every machine on the call stack, outermost first. A call must satisfy them all."""

    rules: dict[Capability, tuple[PermissionRule, ...]]
    allowed: frozenset[Capability] = frozenset()  # the capabilities for which `ask` counts as `allow`
    sandbox_grants: tuple[SandboxGrant, ...] = ()  # a sandboxed command gets only what all of them grant
    is_sandbox_waived: bool = False  # a user approved this one call, knowing that the host has no sandbox

    @classmethod
    def from_rules(
        cls,
        declared_rules: Mapping[Capability, PermissionRule],
        allowed: Collection[Capability] = (),
        sandbox: SandboxGrant | None = None,
    ) -> Permissions:
        """Return the permissions of a root machine: `declared_rules`, completed with `DEFAULT_RULES`."""
        return cls(
            {capability: (declared_rules.get(capability, rule),) for capability, rule in DEFAULT_RULES.items()},
            frozenset(allowed),
            _append_grant((), declared_rules, sandbox),
        )

    def restrict_to(
        self, declared_rules: Mapping[Capability, PermissionRule], sandbox: SandboxGrant | None = None
    ) -> Permissions:
        """Return the permissions of a called machine that has `declared_rules` and the grant `sandbox`."""
        restricted = {capability: (*self.rules[capability], rule) for capability, rule in declared_rules.items()}
        grants = _append_grant(self.sandbox_grants, declared_rules, sandbox)
        return Permissions(self.rules | restricted, self.allowed, grants)

    @property
    def requires_sandbox(self) -> bool:
        """Whether a `shell` rule is `sandbox` or a list."""
        return any(map(_is_sandboxed, self.rules["shell"]))

    def check_not_denied(self, capability: Capability) -> None:
        """Raise a `permission` error if any rule for `capability` is `deny`."""
        if "deny" in self.rules[capability]:
            raise EngineError("permission", f"the machine's permissions deny `{capability}`")

    def requires_approval(self, capability: Capability) -> bool:
        """Return whether a rule for `capability` is `ask` and `allowed` does not override it."""
        return "ask" in self.rules[capability] and capability not in self.allowed

    def get_allowlists(self, capability: Capability) -> list[tuple[str, ...]]:
        """Return the allowlists for `capability`. A call must match every one."""
        return [rule for rule in self.rules[capability] if isinstance(rule, tuple)]


def _is_sandboxed(rule: PermissionRule | None) -> bool:
    return rule == "sandbox" or isinstance(rule, tuple)


def _append_grant(
    grants: tuple[SandboxGrant, ...], declared_rules: Mapping[Capability, PermissionRule], sandbox: SandboxGrant | None
) -> tuple[SandboxGrant, ...]:
    """The outermost machine that uses the sandbox sets the upper bound, even if it declares no grant."""
    if sandbox:
        return (*grants, sandbox)
    return (SandboxGrant(),) if not grants and _is_sandboxed(declared_rules.get("shell")) else grants
