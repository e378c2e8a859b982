machine: sleep
description: Waits.

inputs:
  seconds: {type: number, minimum: 0}

outputs: {}

steps:
  - {id: sleep, call: "engine.stdlib_tools.clocks:sleep", with: "{{ input }}"}

verifies:
  - test: takes no time in a test
    given: {seconds: 3600}
    assert: ["output == {}"]
