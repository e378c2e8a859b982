"""A wall clock that a test can move."""

import time

from engine.runtime.clock import SystemClock


class ManualClock:
    """Replaces `time.time`. A blocking timer advances it at once, and is logged in `sleeps`."""

    def __init__(self, monkeypatch):
        self.now = float(int(time.time()))
        self.sleeps = []
        self.interrupt_after = None  # if set, the next timer raises `KeyboardInterrupt` after this many seconds
        monkeypatch.setattr(time, "time", lambda: self.now)
        monkeypatch.setattr(SystemClock, "sleep_until", self._sleep_until)

    def advance(self, seconds):
        self.now += seconds

    async def _sleep_until(self, deadline):
        if self.interrupt_after is not None:
            self.advance(self.interrupt_after)
            self.interrupt_after = None
            raise KeyboardInterrupt
        self.sleeps.append(deadline - self.now)
        self.now = max(self.now, deadline)
