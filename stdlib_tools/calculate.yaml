machine: calculate
description: Works out arithmetic.

inputs:
  expression: {type: string, description: "Numbers, + - * / // % ** and ( )"}

outputs:
  result: number

steps:
  - {id: calculate, call: "engine.stdlib_tools.arithmetic:calculate", with: "{{ input }}"}

verifies:
  - test: keeps integers exact
    given: {expression: (2 ** 62 + 2) / 2}
    expect: {result: 2305843009213693953}
  - test: gives fractions
    given: {expression: 7 / 2}
    expect: {result: 3.5}
  - test: refuses a huge result
    given: {expression: 10 ** 10 ** 10}
    expect_error: {kind: tool, message: too large}
  - test: refuses code
    given: {expression: "len('abc')"}
    expect_error: {kind: tool, message: not arithmetic}
