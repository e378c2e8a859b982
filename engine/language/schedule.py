"""A machine's `schedule`, and the times of its ticks."""

from collections.abc import Iterator
from datetime import datetime
from itertools import takewhile
lazy from zoneinfo import ZoneInfo

from msgspec import Struct, field
lazy from cronsim import CronSim

from engine.language.values import Json


class Schedule(Struct, frozen=True):
    """When a server starts runs of a machine, and with which inputs. All times are Unix times."""

    cron: str  # five fields, or six with the seconds first
    timezone: str = "UTC"
    inputs: dict[str, Json] = field(default_factory=dict)

    def iter_ticks(self, after: float) -> Iterator[float]:
        """Yield the ticks later than `after`, in ascending order."""
        # cronsim handles daylight saving time only in five-field expressions, so the seconds are added here.
        start = datetime.fromtimestamp(after - 60, ZoneInfo(self.timezone))
        seconds = sorted(CronSim(self.cron, start).seconds)
        for minute in CronSim(" ".join(self.cron.split()[-5:]), start):
            for second in seconds:
                if (tick := minute.timestamp() + second) > after:
                    after = tick
                    yield tick

    def find_latest_tick(self, after: float, until: float) -> float | None:
        """Return the last tick that is later than `after` and not later than `until`, or None."""
        # The window doubles, so that a long downtime is not searched tick by tick.
        window = 1.0
        while True:
            start = max(after, until - window)
            tick = max(takewhile(lambda tick: tick <= until, self.iter_ticks(start)), default=None)
            if tick is not None or start == after:
                return tick
            window *= 2
