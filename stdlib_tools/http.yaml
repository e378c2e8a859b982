machine: http
description: Makes an HTTP request.

inputs:
  url: string
  method?: {type: string, pattern: "^[A-Za-z]+$", description: "By default GET, or POST with a body"}
  query?: object
  headers?: object
  json?: {description: A body to send as JSON}
  body?: {type: string, description: A body to send as it is}
  check?: {type: boolean, description: False accepts a status of 400 and up}

outputs:
  status: {type: integer, minimum: 100, maximum: 999, examples: [200]}
  headers: {type: object, additionalProperties: string, description: Names are in lower case}
  text: string
  json?: {description: "The text parsed, if it is JSON"}

steps:
  - {id: http, call: "engine.stdlib_tools.web:http", with: "{{ input }}"}

verifies:
  - test: passes the response on
    given: {url: "https://api.example.com/items", query: {page: 2}}
    assuming:
      http: {status: 200, headers: {}, text: "[1]", json: [1]}
    expect: {status: 200, json: [1]}
    assert: ["calls.http[0].with.query.page == 2"]
  - test: explains a URL with no host
    given: {url: /items}
    real: [http]
    expect_error: {kind: tool, message: and a host}
  - test: speaks only HTTP
    given: {url: "file:///notes.txt"}
    real: [http]
    expect_error: {kind: permission, message: "https://"}
