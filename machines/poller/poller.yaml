# yaml-language-server: $schema=../../schemas/machine.schema.json
machine: poller
description: Waits until an export is ready, then collects all its pages. It asks no model.

inputs:
  url: string
  wait: {type: number, default: 1, minimum: 0, maximum: 60, description: Seconds before the second try; it doubles}

outputs:
  items: array
  pages: integer

# List your API's host here.
permissions:
  http: [127.0.0.1]

steps:
  - id: collect
    while: loop.more
    accumulate: {more: true, cursors: [null], items: [], pages: 0, tries: 0}
    max_iterations: 1000
    do:
      - id: fetch
        call: std/http
        with: {url: "{{ input.url }}", query: {cursor: "{{ loop.cursors | last }}"}}
        retry: {attempts: 3, delay: 1s, backoff: 2}
        timeout: 30s
        ensure:
          - that: output.status == 202 or output.json.items | default(null) is array
            else: The reply has no `items`.

      - match: steps.fetch.status
        when:
          202:
            - if: loop.tries == 5
              fail: The export is still not ready after 6 tries.
            - {id: pause, call: std/sleep, with: {seconds: "{{ input.wait * 2 ** loop.tries }}"}}
            - compute: {tries: "{{ loop.tries + 1 }}"}
        otherwise:
          let: {next: "{{ steps.fetch.json.next | default(null) }}"}
          do:
            - if: next is not null and next in loop.cursors
              fail: The pages go round in a circle at `{{ next }}`.
            - compute:
                items: "{{ loop.items + steps.fetch.json.items }}"
                pages: "{{ loop.pages + 1 }}"
                cursors: "{{ loop.cursors + [next] }}"
                more: "{{ next is not null }}"

verifies:
  - test: waits longer each time, then follows the cursor
    given: &export {url: "http://127.0.0.1:8765/export"}
    assuming:
      fetch:
        - {status: 202}
        - {status: 202}
        - {status: 200, json: {items: [a, b], next: p2}}
        - {status: 200, json: {items: [c]}}
    expect: {items: [a, b, c], pages: 2}
    assert:
      - calls.pause | map(attribute='with.seconds') == [1, 2]
      - calls.fetch[3].with.query.cursor == 'p2'

  - test: tries a page again after an outage or a broken reply
    given: *export
    assuming:
      fetch: [{status: 503}, {status: 200, text: <html>}, {status: 200, json: {items: [a]}}]
    expect: {items: [a], pages: 1}

  - test: gives up on an export that is never ready
    given: *export
    assuming:
      fetch: {status: 202}
    expect_error: {kind: failed, message: not ready}
    assert: [calls.fetch | length == 6]

  - test: stops when a page leads back to itself
    given: *export
    assuming:
      fetch: {status: 200, json: {items: [a], next: p2}}
    expect_error: {kind: failed, message: circle}
