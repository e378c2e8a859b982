"""The `clock` and `sleep` tools."""

import asyncio
from datetime import UTC, datetime, tzinfo
lazy from zoneinfo import ZoneInfo, available_timezones

from engine.language.diagnostics import find_closest_match
from engine.language.errors import EngineError
from engine.language.values import Json, format_preview
from engine.runtime.tool import ToolContext, ToolMetadata, define_standard_tool


@define_standard_tool(ToolMetadata(read_only=True))
def clock(context: ToolContext, timezone: str | None) -> Json:
    now = datetime.now(_resolve_timezone(timezone or "UTC"))
    return {"iso": now.isoformat(timespec="seconds"), "unix": int(now.timestamp())}


@define_standard_tool(ToolMetadata(delay_parameter="seconds", read_only=True))
async def sleep(context: ToolContext, seconds: float) -> Json:
    await asyncio.sleep(seconds)
    return {}


def _resolve_timezone(name: str) -> tzinfo:
    if name.upper() == "UTC":  # needs no time zone database
        return UTC
    try:
        return ZoneInfo(name)
    except KeyError, ValueError, OSError:
        zones = sorted(available_timezones())
        zones_by_name = {zone.rpartition("/")[2]: zone for zone in zones} | {zone: zone for zone in zones}
        closest_match = find_closest_match(name, zones_by_name)
        hint = (
            f"did you mean `{zones_by_name[closest_match]}`?" if closest_match else "use a name such as `Europe/Paris`"
        )
        raise EngineError("tool", f"{format_preview(name)} is not a time zone; {hint}") from None
