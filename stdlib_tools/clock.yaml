machine: clock
description: Gives the date and time now.

inputs:
  timezone?: {type: string, description: "Such as Europe/Paris; UTC by default"}

outputs:
  iso: {type: string, format: date-time}
  unix: {type: integer, description: Seconds since 1970}

steps:
  - {id: clock, call: "engine.stdlib_tools.clocks:clock", with: "{{ input }}"}

verifies:
  - test: tells the time in UTC
    real: [clock]
    assert: ["'+00:00' in output.iso", output.unix > 1700000000]
  - test: refuses an unknown time zone
    given: {timezone: Mars/Olympus}
    real: [clock]
    expect_error: {kind: tool, message: not a time zone}
