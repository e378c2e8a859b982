machine: invoices
description: Reads an invoice twice, settles the differences, and decides who must approve it.
inputs:
  text: string
  limits: {fields: {automatic: number, manager: number}}
outputs:
  route: {enum: [pay, manager, director]}
  total: number
  doubts: [string]
steps:
  - parallel:
      - id: lines
        ask: "List the lines of this invoice.\n{{ input.text }}"
        returns:
          items: [{fields: {name: string, quantity: integer, price: number}}]
        ensure:
          - {that: output.items | length > 0, else: An invoice has at least one line.}
      - id: header
        ask: "Give the supplier, currency and total.\n{{ input.text }}"
        returns: {supplier: string, currency: {enum: [EUR, USD]}, total: number}
  - id: amounts
    for_each: steps.lines.items
    do: {compute: "{{ item.quantity * item.price }}"}
  - id: settle
    while: not loop.agreed and loop.round < 2
    accumulate:
      agreed: "{{ (steps.amounts | sum - steps.header.total) | abs < 0.01 }}"
      total: "{{ steps.header.total }}"
      round: 0
      doubts: []
    do: {run: look_again}
  - id: euros
    match: steps.header.currency
    when:
      EUR: {compute: {amount: "{{ loop.total }}"}}
      USD: {compute: {amount: "{{ (loop.total * 0.9) | round(2) }}"}}
  - if: steps.euros.amount <= input.limits.automatic and loop.agreed
    return: {route: pay, total: "{{ steps.euros.amount }}", doubts: "{{ loop.doubts }}"}
  - compute:
      route: "{{ 'manager' if steps.euros.amount <= input.limits.manager else 'director' }}"
      total: "{{ steps.euros.amount }}"
      doubts: "{{ loop.doubts }}"
flows:
  look_again:
    - id: second
      ask: "{{ steps.header.supplier }}'s lines add up to {{ steps.amounts | sum }}, not {{ loop.total }}. Why?"
      returns: {total: number, reason: string, sure: boolean}
    - compute:
        agreed: "{{ steps.second.sure }}"
        total: "{{ steps.second.total }}"
        round: "{{ loop.round + 1 }}"
        doubts: "{{ loop.doubts + [steps.second.reason] }}"
verifies:
  - test: a small invoice that adds up is paid
    given: {text: x, limits: {automatic: 100, manager: 1000}}
    assuming:
      lines: {items: [{name: pen, quantity: 2, price: 5}]}
      header: {supplier: Acme, currency: EUR, total: 10}
    expect: {route: pay, total: 10, doubts: []}
  - test: a doubtful one goes to a manager
    given: {text: x, limits: {automatic: 100, manager: 1000}}
    assuming:
      lines: {items: [{name: pen, quantity: 2, price: 5}]}
      header: {supplier: Acme, currency: USD, total: 12}
      second: {total: 20, reason: tax, sure: false}
    expect: {route: manager, total: 18, doubts: [tax, tax]}
