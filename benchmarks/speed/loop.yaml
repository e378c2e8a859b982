machine: loop
description: Reason, dispatch and observe, with the reasoning stubbed.
inputs: {iterations: integer}
outputs: {history: [string]}
steps:
  - while: not loop.done
    max_iterations: 1000000
    accumulate: {done: false, count: 0, history: []}
    do:
      - id: reason
        compute: {action: "{{ 'add' if loop.count < input.iterations else 'stop' }}", a: "{{ loop.count }}", b: 1}
      - match: steps.reason.action
        when:
          add:
            - {id: act, call: "workload:add", with: {a: "{{ steps.reason.a }}", b: "{{ steps.reason.b }}"}, idempotent: true}
            - id: observe
              compute:
                count: "{{ loop.count + 1 }}"
                history: "{{ loop.history + ['.' * 190 ~ (steps.act.result + 1000000000)] }}"
          stop: {compute: {done: true}}
