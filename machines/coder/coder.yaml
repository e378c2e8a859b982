# yaml-language-server: $schema=../../schemas/machine.schema.json
machine: coder
description: Edits the code under src/ until the tests pass.

inputs:
  max_attempts: {type: integer, default: 3, minimum: 1, maximum: 10}

outputs:
  changes: {type: array, items: string, description: What the agent says it did in each attempt}

# The tests execute the code that the agent writes. A listed command runs in the sandbox, so that code too can write
# only src/, and has no network.
permissions:
  write: ["src/**"]
  shell: [python3 -B -m unittest]

steps:
  - id: work
    accumulate: {changes: []}
    max_iterations: 22  # ten repairs, eleven test runs and the final state
    states:
      # The machine runs the tests, so it does not rely on the agent's claim that they pass.
      test:
        do:
          id: suite
          call: std/shell
          with: {command: python3 -B -m unittest, check: false}
          timeout: 5m
          idempotent: true
        next:
          - {if: steps.suite.exit_code == 0, to: passing}
          - {if: loop.changes | length < input.max_attempts, to: repair}
          - to: stuck

      repair:
        do:
          - id: agent
            system: You repair the code under src/. Read a file before you edit it. End by saying what you changed.
            ask: |
              The tests fail:

              {{ steps.suite.stderr[-4000:] }}
            conversation: repairs
            tools: [std/glob, std/grep, std/read_file, std/edit_file]
            max_turns: 12
          - compute: {changes: "{{ loop.changes + [steps.agent.text] }}"}
        next: test

      passing: {}

      stuck:
        do: {fail: "The tests still fail after {{ input.max_attempts }} attempts:\n{{ steps.suite.stderr[-1000:] }}"}

verifies:
  - test: edits again when the first edit is not enough
    files: {src/price.py: "RATE = 1\n"}
    assuming:
      suite: [{exit_code: 1, stderr: 1 != 3}, {exit_code: 1, stderr: 2 != 3}, {exit_code: 0}]
      agent:
        - $call: {tool: edit_file, with: {path: src/price.py, old: "1", new: "2"}}
        - {text: Made it 2.}
        - $call: {tool: edit_file, with: {path: src/price.py, old: "2", new: "3"}}
        - {text: Made it 3.}
    expect: {changes: [Made it 2., Made it 3.]}
    assert:
      - files['src/price.py'] == 'RATE = 3\n'
      - "'2 != 3' in calls.agent[2].prompt"

  - test: cannot pass by editing the tests, or by saying so
    given: {max_attempts: 1}
    files: {test_price.py: assert RATE == 3}
    assuming:
      suite: {exit_code: 1, stderr: 1 != 3}
      agent:
        - $call: {tool: edit_file, with: {path: test_price.py, old: "3", new: "1"}}
        - {text: All tests pass now.}
    expect_error: {kind: failed, message: 1 != 3}
    assert: ["files['test_price.py'] == 'assert RATE == 3'"]
