machine: square
inputs: {n: integer}
steps:
  - {call: std/calculate, with: {expression: "{{ input.n }} ** 2"}}
