# yaml-language-server: $schema=../../schemas/machine.schema.json
machine: sql_analyst
description: >
  Answers a question about a SQLite database. The model writes a query and is shown the database's error if it fails.
  The result is the database's own rows, and the database is opened read-only.

inputs:
  question: string
  database: {type: string, description: The path of a SQLite file}

outputs:
  query: string
  csv: string

steps:
  - id: schema
    call: std/sql
    with: {database: "{{ input.database }}", query: "select sql from sqlite_schema where type in ('table', 'view')"}

  - id: attempts
    while: loop.result is none and loop.count < 3
    accumulate: {result: null, query: "", failure: "", count: 0}
    do:
      - id: write
        system: |
          Write one SQLite SELECT statement that answers the question. The tables are:
          {% for row in steps.schema.rows %}
          {{ row | first | default('') }}
          {% endfor %}
        ask: |
          {{ input.question }}
          {% if loop.failure %}

          This query failed: {{ loop.query }}
          The error was: {{ loop.failure }}
          {% endif %}
        returns: {query: string}
      - id: execute
        call: std/sql
        with: {database: "{{ input.database }}", query: "{{ steps.write.query }}"}
        on_error: continue
      - compute:
          result: "{{ null if steps.execute.error else steps.execute }}"
          query: "{{ steps.write.query }}"
          failure: "{{ steps.execute.error.message if steps.execute.error else '' }}"
          count: "{{ loop.count + 1 }}"

  - if: loop.result is none
    fail: "No query succeeded in {{ loop.count }} attempts: {{ loop.failure }}"

  - compute:
      query: "{{ loop.query }}"
      csv: "{{ loop.result.rows | to_csv(loop.result.columns) }}"

verifies:
  - test: shows the model its error, and returns the rows of the corrected query
    given: {question: "How many orders are there?", database: shop.db}
    assuming:
      schema: {columns: [sql], rows: [["CREATE TABLE orders (id integer)"]], row_count: 1}
      write: [{query: select count(*) from order}, {query: select count(*) as n from orders}]
      execute:
        - {$error: {kind: tool, message: 'near "order": syntax error'}}
        - {columns: [n], rows: [[12]], row_count: 1}
    expect: {query: select count(*) as n from orders, csv: "\"n\"\r\n12\r\n"}
    assert:
      - "'CREATE TABLE orders' in calls.write[0].system"
      - "'syntax error' in calls.write[1].prompt"

  - test: cannot change the database
    given: {question: Add a table., database: empty.db}
    files: {empty.db: ""}
    real: [schema, execute]
    assuming:
      write: {query: create table extra (id)}
    expect_error: {kind: failed, message: readonly}
