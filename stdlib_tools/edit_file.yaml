machine: edit_file
description: Replaces one piece of text in a file.

inputs:
  path: {type: string, description: A relative path}
  old: {type: string, minLength: 1, description: Exact text that occurs once}
  new: string

outputs:
  path: string

steps:
  - {id: edit_file, call: "engine.stdlib_tools.files:edit_file", with: "{{ input }}"}

verifies:
  - test: replaces the text
    given: {path: a.py, old: x = 1, new: x = 2}
    files: {a.py: "x = 1\ny = 1\n"}
    assert: ["files['a.py'].splitlines() == ['x = 2', 'y = 1']"]
  - test: refuses text that is absent
    given: {path: a.py, old: z, new: y}
    files: {a.py: x = 1}
    expect_error: {kind: tool, message: is not in}
  - test: refuses text that occurs twice
    given: {path: a.py, old: "= 1", new: "= 2"}
    files: {a.py: "x = 1\ny = 1\n"}
    expect_error: {kind: tool, message: not unique}
