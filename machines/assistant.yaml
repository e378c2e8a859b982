# yaml-language-server: $schema=../schemas/machine.schema.json
machine: assistant
description: A chat assistant that can calculate, tell the time, and work with files and the shell.

inputs:
  message: string

outputs:
  text: string

# File writes and commands keep their default permission, so each call requires your approval.
steps:
  - id: reply
    system: You are a helpful assistant. Use a tool when you need a fact or a figure, and answer briefly.
    ask: "{{ input.message }}"
    conversation: chat
    tools: [std/calculate, std/clock, std/list_dir, std/read_file, std/write_file, std/shell]

verifies:
  - test: works out a sum with the calculator
    given: {message: What is 17 times 23?}
    assuming:
      reply:
        - $call: {tool: calculate, with: {expression: 17 * 23}}
        - {text: It is 391.}
    expect: {text: It is 391.}
    assert:
      - "'391' in calls.reply[1].prompt"

  - test: remembers a file that it read in an earlier turn
    given:
      - {message: Read my notes.}
      - {message: Save the day to day.txt.}
    files: {notes.txt: The launch is on Friday.}
    assuming:
      reply:
        - $call: {tool: read_file, with: {path: notes.txt}}
        - {text: I have read them.}
        - $call: {tool: write_file, with: {path: day.txt, content: Friday}}
        - {text: Saved.}
    assert:
      - "'launch is on Friday' in calls.reply[2].prompt"
      - files['day.txt'] == 'Friday'

  - test: hears of a command that fails
    given: {message: Is the build fine?}
    assuming:
      shell: {$error: "make: no rule to make target"}
      reply:
        - $call: {tool: shell, with: {command: make}}
        - {text: "No, make has no target."}
    assert:
      - "'no rule to make target' in calls.reply[1].prompt"
