machine: read_document
description: Reads the text of a PDF, Word, PowerPoint, spreadsheet or HTML file.

inputs:
  path: {type: string, description: A relative path}
  pages?: {type: [string, integer], maxLength: 1000, description: "Only these pages, slides or sheets, such as 1-3,7"}

outputs:
  text: string
  page_count: integer

steps:
  - {id: read_document, call: "engine.stdlib_tools.retrieval:read_document", with: "{{ input }}"}

verifies:
  - test: reads the visible text of a page
    given: {path: a.html}
    files: {a.html: "<h1>Title</h1><script>x()</script><p>One &amp; <b>two</b></p>"}
    expect: {text: "Title\nOne & two\n", page_count: 1}
  - test: names a damaged document
    given: {path: a.docx}
    files: {a.docx: not a ZIP file}
    expect_error: {kind: tool, message: "`a.docx` is damaged"}
