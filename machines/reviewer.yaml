# yaml-language-server: $schema=../schemas/machine.schema.json
machine: reviewer
description: Reviews each file that a branch changes, and posts the findings as one comment on its pull request.

inputs:
  repository: {type: string, pattern: '^[\w-]+/[\w.-]+$', description: OWNER/NAME}
  pull_request: {type: integer, minimum: 1}
  base: {type: string, default: main, pattern: '^\w', description: The branch to compare with}
  max_diff: {type: integer, default: 50000, description: The most characters of one file's diff to review}

outputs:
  findings: [{fields: {path: string, line: integer, severity: {enum: [bug, risk, style]}, note: string}}]
  unreviewed: [string]
  comment?: {type: string, description: The address of the comment}

secrets: [GITHUB_TOKEN]
permissions:
  shell: [git diff, git --literal-pathspecs diff]
  http: [api.github.com]
budget: {model_calls: 200}

steps:
  - id: changed
    call: std/shell
    with: {command: [git, diff, --name-only, -z, --diff-filter=d, "{{ input.base }}...HEAD", --]}
    idempotent: true

  - id: reviews
    for_each: steps.changed.stdout.split('\x00') | select
    as: path
    concurrency: 4
    do:
      - id: diff
        call: std/shell
        with: {command: [git, --literal-pathspecs, diff, "{{ input.base }}...HEAD", --, "{{ path }}"]}
        idempotent: true
      - id: review
        if: steps.diff.stdout | length <= input.max_diff
        system: You review code. Report only real faults in the added lines. If there are none, report none.
        ask: "{{ steps.diff.stdout }}"
        returns:
          findings:
            type: array
            maxItems: 5
            items: {fields: {line: integer, note: string, severity: {enum: [bug, risk, style]}}}
      - id: placed
        for_each: steps.review.findings | default([])
        do: {compute: "{{ item | merge({'path': path}) }}"}
      - compute: {path: "{{ path }}", reviewed: "{{ steps.review is not null }}", findings: "{{ steps.placed }}"}

  - id: merged
    compute:
      findings: "{{ steps.reviews | map(attribute='findings') | flatten | sort(attribute='severity') }}"
      unreviewed: "{{ steps.reviews | rejectattr('reviewed') | map(attribute='path') }}"

  - id: post
    if: steps.merged.findings or steps.merged.unreviewed
    call: std/http
    with:
      url: https://api.github.com/repos/{{ input.repository | urlencode }}/issues/{{ input.pull_request }}/comments
      headers: {Authorization: "Bearer {{ secrets.GITHUB_TOKEN }}"}
      json:
        body: |
          {% for finding in steps.merged.findings %}
          - **{{ finding.severity }}** `{{ finding.path }}:{{ finding.line }}` {{ finding.note }}
          {% endfor %}
          {% for path in steps.merged.unreviewed %}
          - `{{ path }}` is too large to review.
          {% endfor %}

  - compute:
      findings: "{{ steps.merged.findings }}"
      unreviewed: "{{ steps.merged.unreviewed }}"
      comment: "{{ steps.post.json.html_url if steps.post.json.html_url | default(null) is string else null }}"

verifies:
  - test: posts the findings of all files, the gravest first
    given: {repository: example/shop, pull_request: 7}
    assuming:
      changed: {stdout: "cart.py\0tax.py\0"}
      diff: [{stdout: "+import os"}, {stdout: "+rate = 1 / 0"}]
      review:
        - findings: [{line: 1, severity: style, note: Unused import.}]
        - findings: [{line: 4, severity: bug, note: Divides by zero.}]
      post: {status: 201, json: {html_url: "https://example.com/7"}}
    expect: {comment: "https://example.com/7"}
    assert:
      - "'1 / 0' in calls.review[1].prompt"
      - calls.post[0].with.url.endswith('/example/shop/issues/7/comments')
      - calls.post[0].with.json.body.startswith('- **bug** `tax.py:4` Divides by zero.\n- **style** `cart.py:1`')

  - test: names a file that is too large
    given: {repository: example/shop, pull_request: 7, max_diff: 5}
    assuming:
      changed: {stdout: "huge.json\0tax.py\0"}
      diff: [{stdout: "+[1, 2, 3]"}, {stdout: "+1"}]
      review: [{findings: []}]
      post: {status: 201}
    expect: {findings: [], unreviewed: [huge.json]}
    assert: ["'`huge.json` is too large' in calls.post[0].with.json.body"]

  - test: posts nothing when nothing changed
    given: {repository: example/shop, pull_request: 7}
    assuming:
      changed: {stdout: ""}
    expect: {findings: [], unreviewed: [], comment: null}
