machine: effects
description: Performs every kind of effect, then ends as `ending` selects.
inputs:
  ending: {enum: [done, question, approval, command]}
  credential: string
secrets: [FIXTURE_TOKEN]
permissions: {shell: allow, write: allow, mcp: allow}
mcp:
  local: {command: python3, args: [mcp_server.py]}
steps:
  - id: agent
    system: Use the calculator.
    ask: Six sevens?
    attach: pixel.png
    tools: [std/calculate]
    conversation: main
    budget: {model_calls: 5}
    timeout: 10m
  - {id: typed, ask: "As a number?", returns: {n: integer}}
  - {id: echo, call: mcp/local/echo, with: {text: "{{ input.credential }}", token: "{{ secrets.FIXTURE_TOKEN }}"}}
  - {id: note, call: std/remember, with: {text: Six sevens are 42., scope: sums}}
  - id: missing
    call: std/read_file
    with: {path: missing.txt}
    retry: {attempts: 2, delay: 10ms}
    on_error: continue
  - id: race
    parallel:
      - {id: loser, call: std/sleep, with: {seconds: 600}}
      - {id: winner, fail: Stopped.}
    on_error: continue
  - {id: slow, call: std/sleep, with: {seconds: 600}, timeout: 50ms, on_error: continue}
  - id: squares
    for_each: "[1, 2]"
    concurrency: 2
    do: {call: ./square.yaml, with: {n: "{{ item }}"}}
  - match: input.ending
    when:
      question: {id: question, ask_person: "Which colour?", returns: {colour: string}}
      approval: {id: approval, call: std/write_file, with: {path: out.txt, content: Approved.}, approve: true}
      command: {id: command, call: std/shell, with: {command: sh command.sh}}
    otherwise: {compute: null}
  - compute:
      n: "{{ steps.typed.n }}"
      echo: "{{ steps.echo.text }}"
      credential_length: "{{ input.credential | length }}"
      errors: "{{ [steps.missing.error.kind, steps.race.error.kind, steps.slow.error.kind] }}"
      squares: "{{ steps.squares }}"
