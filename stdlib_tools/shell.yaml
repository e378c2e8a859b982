machine: shell
description: Runs a command in the workspace.

inputs:
  command:
    type: [string, array]
    items: {type: [string, number, boolean]}
    minItems: 1
    description: A command line, or an array of arguments
  stdin?: string
  env?: {type: object, description: Environment variables}
  check?: {type: boolean, description: False accepts a non-zero exit code}

outputs:
  stdout: string
  stderr: string
  exit_code: integer

steps:
  - {id: shell, call: "engine.stdlib_tools.processes:shell", with: "{{ input }}"}

verifies:
  - test: runs a command
    given: {command: echo hello}
    real: [shell]
    expect: {exit_code: 0}
    assert: ["output.stdout | trim == 'hello'"]
  - test: fails on a non-zero exit code
    given: {command: exit 3}
    real: [shell]
    expect_error: {kind: tool, message: exit code 3}
  - test: reports the code when unchecked
    given: {command: exit 3, check: false}
    real: [shell]
    expect: {exit_code: 3}
