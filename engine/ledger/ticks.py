"""The latest tick of each schedule. Claiming a tick names its run, which any server can then create, once."""

from msgspec import Struct

from engine.ledger.store import RunStore


class TickClaim(Struct, frozen=True):
    """The Unix time up to which a schedule has been served, and the run of its latest tick, unless that is deleted."""

    tick: float
    run_id: str | None


def read_claim(store: RunStore, schedule_name: str) -> TickClaim | None:
    """Return the schedule's latest claim, or None if no server has seen the schedule."""
    rows = store.execute_query("SELECT tick, run_id FROM ticks WHERE schedule = ?", schedule_name)
    return TickClaim(*rows[0]) if rows else None


def replace_claim(store: RunStore, schedule_name: str, expected: TickClaim | None, claim: TickClaim) -> bool:
    """Store `claim` if the schedule's latest claim is still `expected`, and return whether it was."""
    with store.begin_transaction() as connection:
        if read_claim(store, schedule_name) != expected:
            return False
        connection.execute("INSERT OR REPLACE INTO ticks VALUES (?, ?, ?)", (schedule_name, claim.tick, claim.run_id))
        return True
