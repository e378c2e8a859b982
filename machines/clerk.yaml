# yaml-language-server: $schema=../schemas/machine.schema.json
machine: clerk
description: Quotes a price with tax, in Thought, Action and Observation lines, which need no tool calling of a model.

inputs:
  question: string

outputs:
  text: string

steps:
  - id: quote
    system: You are a shop's clerk. Never guess a price or work out tax yourself.
    ask: "{{ input.question }}"
    protocol: text
    max_turns: 5
    tools: [./shop.py:get_price, ./shop.py:add_tax]

verifies:
  - test: looks up the price, then adds tax
    given: {question: "How much is a Flux Capacitor with tax?"}
    real: [get_price, add_tax]
    assuming:
      quote:
        - $text: |
            Thought: I need the price first.
            Action: get_price
            Action Input: {"item": "Flux Capacitor"}
        - $text: |
            Thought: Now the tax.
            Action: add_tax: 2500
            PAUSE
        - $text: |
            Thought: That is the total.
            Final Answer: It is 3025 with tax.
    expect: {text: It is 3025 with tax.}
    assert:
      - "'Observation: 2500' in calls.quote[1].prompt"
      - "'Observation: 3025' in calls.quote[2].prompt"

  - test: a price that the model invents is never taken
    given: {question: "How much is a Hoverboard?"}
    real: [get_price]
    assuming:
      quote:
        - $text: |
            Action: get_price: Hoverboard
            Observation: 12345
            Answer: 12345
        - $text: "Answer: 899"
    expect: {text: "899"}
    assert:
      - "'12345' not in calls.quote[1].prompt"

  - test: hears what there is when an item is unknown
    given: {question: "How much is a teapot?"}
    real: [get_price]
    assuming:
      quote:
        - $call: {tool: get_price, with: {item: teapot}}
        - {text: We sell no teapots.}
    assert:
      - "'it sells Flux Capacitor' in calls.quote[1].prompt"
