machine: order
description: Charges an approved order, waits for it to ship, and refunds it if it does not.

inputs:
  order: string
  amount: {type: number, minimum: 0}

outputs:
  status: {enum: [shipped, refunded, declined]}
  tracking?: string

unknown_fields: ignore  # a carrier's webhook has more fields than `tracking`

steps:
  - id: review
    ask_person: "Accept order {{ input.order }} for {{ input.amount }}?"
    returns: {accepted: boolean}
    timeout: 1h
    catch: [timeout]
    on_error:
      id: escalate
      ask_person: "For a manager: order {{ input.order }} has waited an hour. Accept it?"
      returns: {accepted: boolean}
      timeout: 1d

  - if: not steps.review.accepted
    return: {status: declined}

  - id: pay
    call: ./payments.py:charge_card
    with: {order: "{{ input.order }}", amount: "{{ input.amount }}", key: "{{ run.id }}"}

  - id: shipped
    wait: {signal: shipped}
    returns: {tracking: string}
    timeout: 2d
    catch: [timeout]
    on_error:
      - id: refund
        call: ./payments.py:refund_payment
        with: {payment_id: "{{ steps.pay.payment_id }}"}
      - return: {status: refunded}

  - compute: {status: shipped, tracking: "{{ steps.shipped.tracking }}"}

verifies:
  - test: ships in time
    given: {order: A-17, amount: 40}
    assuming:
      review: {accepted: true}
      pay: {payment_id: p1}
      shipped: {tracking: 1Z999, carrier: UPS}
    expect: {status: shipped, tracking: 1Z999}

  - test: escalates, and refunds an order that never ships
    given: {order: A-17, amount: 40}
    assuming:
      review: {$timeout: true}
      escalate: {accepted: true}
      pay: {payment_id: p1}
      shipped: {$timeout: true}
      refund: {payment_id: r1}
    expect: {status: refunded}
    assert: ["calls.refund[0].with.payment_id == 'p1'"]

  - test: charges nothing for a declined order
    given: {order: A-17, amount: 40}
    assuming:
      review: {accepted: false}
    expect: {status: declined}

  - test: fails if no manager answers
    given: {order: A-17, amount: 40}
    assuming:
      review: {$timeout: true}
      escalate: {$timeout: true}
    expect_error: {kind: timeout, step: escalate}
