machine: support
description: Answers a customer, with specialists for billing and for technical problems.

inputs:
  message: string

outputs:
  text: string

steps:
  - id: notes  # a user's memories are shared by all their threads, and by nobody else's
    call: std/recall
    with: {query: "{{ input.message }}"}

  - id: triage
    ask: "{{ input.message }}"
    system: |
      You are the first contact of a shop's support. Transfer billing and technical questions to a specialist.
      Remember lasting facts about the customer. Notes so far: {{ steps.notes.memories | map(attribute='text') | list }}
    conversation: main
    tools: [std/remember]
    handoffs: [billing, technical]

  - id: billing
    description: Orders, charges and refunds.
    ask: "{{ input.message }}"
    system: You handle billing. Look up the customer's orders before you refund one.
    tools:
      - std/recall
      - ./shop.py:list_orders
      - {call: ./shop.py:issue_refund, approve: {editable: [amount]}}
    handoffs: [triage]

  - id: technical
    description: Faults, setup and outages.
    ask: "{{ input.message }}"
    system: You handle technical problems. Check for an outage first.
    tools: [std/recall, ./shop.py:get_service_status]
    handoffs: [triage]

verifies:
  - test: billing refunds an order, and hands back
    given: [{message: Refund my kettle.}, {message: Something else.}]
    assuming:
      triage: [$call: {tool: transfer_to_billing}, How can I help?]
      billing:
        - $call: {tool: issue_refund, with: {order: kettle, amount: 40}}
        - I have refunded 40.
        - $call: {tool: transfer_to_triage}
      issue_refund: {result: refunded 40}
    expect: {text: "How can I help?"}
    assert: ["calls.issue_refund[0].with.amount == 40"]

  - test: a note reaches a later turn
    given: [{message: My phone is a Pixel.}, {message: The app crashes on my phone.}]
    assuming:
      triage:
        - $call: {tool: remember, with: {text: Their phone is a Pixel.}}
        - Noted.
        - $call: {tool: transfer_to_technical}
        - Please write to us.
      technical: [$call: {tool: transfer_to_triage}]
    assert: ["'Pixel' in calls.triage[2].system"]
