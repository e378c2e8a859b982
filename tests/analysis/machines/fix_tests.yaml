machine: fix_tests
description: Runs the tests, and lets an agent repair the code until they pass or a person gives up.
inputs:
  target: {type: string, default: tests}
  patience: {type: integer, default: 2}
outputs:
  status: {enum: [green, abandoned]}
  attempts: integer
  last_change?: string
permissions: {shell: [pytest -q, git diff], write: ["src/**"]}
steps:
  - id: work
    accumulate: {attempts: 0, log: "", change: null}
    max_iterations: 12
    states:
      test:
        do:
          - id: pytest
            call: std/shell
            with: {command: "pytest -q {{ input.target | quote }}", check: false}
          - compute: {log: "{{ steps.pytest.stdout[-2000:] }}"}
        next:
          - {if: steps.pytest.exit_code == 0, to: green}
          - {if: loop.attempts >= input.patience, to: escalate}
          - to: repair
      repair:
        do:
          - id: edit
            ask: "Make the tests pass.\n{{ loop.log }}"
            tools: [std/read_file, std/edit_file]
            max_turns: 6
            returns: {file: string, why: string}
          - compute:
              attempts: "{{ loop.attempts + 1 }}"
              change: {file: "{{ steps.edit.file }}", why: "{{ steps.edit.why }}"}
        next: test
      escalate:
        do:
          id: decide
          ask_person: "Still red after {{ loop.attempts }} attempts. Go on?"
          returns: {again: boolean}
        next:
          - {if: steps.decide.again, to: repair}
          - {if: not steps.decide.again, to: abandoned}
      green: {}
      abandoned: {}
  - compute:
      status: "{{ steps.work.state }}"
      attempts: "{{ loop.attempts }}"
      last_change: "{{ loop.change.file ~ ': ' ~ loop.change.why if loop.change else null }}"
verifies:
  - test: one repair is enough
    assuming:
      pytest: [{exit_code: 1, stdout: FAILED test_sum}, {exit_code: 0}]
      edit: {file: src/a.py, why: off by one}
    expect: {status: green, attempts: 1, last_change: "src/a.py: off by one"}
    assert: ["'test_sum' in calls.edit[0].prompt"]
  - test: a person gives up
    given: {patience: 0}
    assuming:
      pytest: {exit_code: 1}
      decide: [{again: true}, {again: false}]
      edit: {file: src/a.py, why: a guess}
    expect: {status: abandoned, attempts: 1}
