# yaml-language-server: $schema=../../schemas/machine.schema.json
machine: invoice
description: Reads an invoice's lines and totals, and asks again when they do not add up.

inputs:
  text: string

outputs: &invoice
  number: string
  currency: {type: string, pattern: "^[A-Z]{3}$"}
  lines:
    type: array
    minItems: 1
    items: {fields: {name: string, quantity: number, unit_price: number, amount: number}}
  tax: number
  total: number

steps:
  - id: extract
    system: Copy this invoice's figures as they are printed. Never change one to make a sum come out.
    ask: "{{ input.text }}"
    returns: *invoice
    # The `else` message of a failed check is sent back to the model, at most twice.
    ensure:
      - for_each: output.lines
        that: (item.quantity * item.unit_price - item.amount) | abs < 0.01
        else: "{{ item.quantity }} at {{ item.unit_price }} is not {{ item.amount }}. Read `{{ item.name }}` again."
      - that: (output.lines | sum(attribute='amount') + output.tax - output.total) | abs < 0.005
        else: >
          The lines come to {{ output.lines | sum(attribute='amount') | round(2) }} and the tax is {{ output.tax }},
          which does not make {{ output.total }}. Look for a line that you missed or misread.

verifies:
  - test: asks again for a line that was missed, then for one that was misread
    given: {text: "No. 7, in EUR: 2 pens at 1.10, 1 pad at 3.30, tax 1.10, total 6.60"}
    assuming:
      extract:
        - &short
          number: "7"
          currency: EUR
          lines: [&pens {name: pen, quantity: 2, unit_price: 1.1, amount: 2.2}]
          tax: 1.1
          total: 6.6
        - <<: *short
          lines: [*pens, {name: pad, quantity: 7, unit_price: 3.3, amount: 3.3}]
        - <<: *short
          lines: [*pens, {name: pad, quantity: 1, unit_price: 3.3, amount: 3.3}]
    expect: {total: 6.6}
    assert:
      - output.lines | map(attribute='quantity') == [2, 1]
      - "'The lines come to 2.2 ' in calls.extract[1].prompt"
      - "'7 at 3.3 is not 3.3' in calls.extract[2].prompt"

  - test: an invoice that never adds up is refused
    given: {text: "No. 7, in EUR: 2 pens at 1.10, tax 1.10, total 6.60"}
    assuming: {extract: *short}
    expect_error: {kind: model, message: does not make 6.6}
