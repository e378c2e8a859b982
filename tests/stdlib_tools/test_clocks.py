import time
from datetime import datetime

import pytest

from engine.stdlib_tools.clocks import clock


@pytest.mark.parametrize(("timezone", "offset"), [(None, "+00:00"), ("Asia/Kolkata", "+05:30")])
def test_clock_returns_current_time_in_timezone(harness, timezone, offset):
    before, now, after = int(time.time()), harness.call_tool(clock, timezone=timezone), time.time()
    assert before <= now["unix"] == datetime.fromisoformat(now["iso"]).timestamp() <= after
    assert now["iso"].endswith(offset)


def test_unknown_timezone_is_an_error(harness):
    assert "did you mean `Asia/Tokyo`?" in harness.assert_error(clock, timezone="tokyo").message
    for name in ("../zone", "Asia", "a\0"):
        assert "not a time zone" in harness.assert_error(clock, timezone=name).message
