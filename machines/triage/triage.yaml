# yaml-language-server: $schema=../../schemas/machine.schema.json
machine: triage
description: Sends a ticket to a team. A refund is paid only once a person approves it.

# The columns of tickets.csv.
inputs:
  ticket_id: {type: string, pattern: '^[\w-]+$'}
  message: string
  paid?: {type: number, exclusiveMinimum: 0, description: "What the order cost, if the ticket is about one"}

outputs:
  team: {enum: [billing, support, sales]}
  refund: {enum: [none, approved, declined]}

permissions:
  write: ["refunds/*.json"]

steps:
  - id: sort
    system: You sort a shop's tickets.
    ask: |
      Is this a request for money back (refund), a fault (problem), or a question before buying (enquiry)?

      {{ input.message }}
    returns:
      kind: {enum: [refund, problem, enquiry]}

  - match: steps.sort.kind
    when:
      problem: {compute: {team: support, refund: none}}
      enquiry: {compute: {team: sales, refund: none}}
      refund:
        - if: input.paid is null
          return: {team: billing, refund: none}
        # The amount comes from the data, so a prompt injection cannot increase it.
        - id: pay
          call: std/write_file
          with:
            path: refunds/{{ input.ticket_id }}.json
            content: "{{ {'amount': input.paid, 'reason': input.message} | tojson }}"
          approve: true
          catch: permission
          on_error: continue
        - compute: {team: billing, refund: "{{ 'declined' if steps.pay.error else 'approved' }}"}

verifies:
  - test: an approved refund is for what was paid
    given: {ticket_id: T-1, message: Refund me 9999., paid: 20}
    assuming: {sort: {kind: refund}}
    expect: {team: billing, refund: approved}
    assert: ["(files['refunds/T-1.json'] | from_json).amount == 20"]

  - test: a declined one is not paid
    given: {ticket_id: T-1, message: Refund me., paid: 20}
    assuming:
      sort: {kind: refund}
      pay: {$error: {kind: permission, message: denied}}
    expect: {team: billing, refund: declined}

  - test: a payment that fails is not taken for a refusal
    given: {ticket_id: T-1, message: Refund me., paid: 20}
    assuming:
      sort: {kind: refund}
      pay: {$error: the disk is full}
    expect_error: {kind: tool, step: pay}

  - test: with no order there is nothing to refund
    given: {ticket_id: T-1, message: Refund me.}
    assuming: {sort: {kind: refund}}
    expect: {team: billing, refund: none}

  - test: a fault goes to support
    given: {ticket_id: T-2, message: The lamp flickers., paid: 20}
    assuming: {sort: {kind: problem}}
    expect: {team: support, refund: none}

  - test: a question goes to sales
    given: {ticket_id: T-3, message: "Is there a blue one?"}
    assuming: {sort: {kind: enquiry}}
    expect: {team: sales, refund: none}
