machine: release_notes
description: Pages through merged changes, sorts each, and writes the notes.
inputs:
  repository: string
  api: {type: string, default: "https://api.example.com"}
  pages: {type: integer, default: 3, maximum: 10}
outputs:
  path: string
  counts: object
  skipped?: [integer]
secrets: [TOKEN]
permissions: {http: [api.example.com], write: ["notes/**"]}
steps:
  - id: fetch
    while: loop.more and loop.page <= input.pages
    accumulate: {page: 1, more: true, changes: []}
    do:
      - id: page
        call: std/http
        retry: 3
        with:
          url: "{{ input.api }}/repos/{{ input.repository | urlencode }}/pulls?page={{ loop.page }}"
          headers: {Authorization: "Bearer {{ secrets.TOKEN }}"}
      - compute:
          page: "{{ loop.page + 1 }}"
          more: "{{ steps.page.json | length > 0 }}"
          changes: "{{ loop.changes + steps.page.json }}"
  - id: sorted
    for_each: steps.fetch.changes[:50]
    as: change
    concurrency: 4
    do:
      - id: kind
        ask: "What kind of change is this? {{ change.title }}"
        returns: {kind: {enum: [feature, fix, chore]}, summary: string}
        on_error: continue
      - compute:
          number: "{{ change.number }}"
          kind: "{{ steps.kind.kind | default('unknown') }}"
          summary: "{{ steps.kind.summary or change.title }}"
  - id: save
    let:
      name: "{{ input.repository | replace('/', '-') }}"
    call: std/write_file
    with:
      path: "notes/{{ name }}.md"
      content: |
        {% for kind, group in steps.sorted | rejectattr('kind', '==', 'chore') | groupby('kind') %}
        ## {{ kind | title }}
        {% for entry in group %}{{ loop.index }}. {{ entry.summary }}
        {% endfor %}{% endfor %}
  - compute:
      path: "{{ steps.save.path }}"
      counts:
        fixes: "{{ steps.sorted | selectattr('kind', '==', 'fix') | length }}"
      skipped: "{{ steps.sorted | selectattr('kind', '==', 'unknown') | map(attribute='number') }}"
verifies:
  - test: two pages, one change that cannot be sorted
    given: {repository: acme/app}
    assuming:
      page:
        - {status: 200, json: [{number: 1, title: Fix crash}, {number: 2, title: Odd}]}
        - {status: 200, json: []}
      kind: [{kind: fix, summary: No more crash}, {$error: overloaded}]
    expect: {path: notes/acme-app.md, counts: {fixes: 1}, skipped: [2]}
    assert:
      - "'1. No more crash' in files['notes/acme-app.md']"
      - "'page=2' in calls.page[1].with.url"
