machine: sql
description: Runs one SQL statement on a database.

inputs:
  database: {type: string, description: The path of a SQLite file or a postgresql:// URL}
  query: {type: string, description: One statement}
  parameters?: {type: [array, object], description: "Values for the placeholders: ? in SQLite, $1 in PostgreSQL"}
  write?: {type: boolean, description: True lets the statement change the database}

outputs:
  columns: [string]
  rows: [array]
  row_count: {type: integer, minimum: 0, description: The number of rows returned or changed}

steps:
  - {id: sql, call: "engine.stdlib_tools.databases:sql", with: "{{ input }}"}

verifies:
  - test: binds parameters as values
    given: {database: empty.db, query: "select ? as name, 1 + 1 as n", parameters: ["'; drop table t"]}
    files: {empty.db: ""}
    real: [sql]
    expect: {columns: [name, n], rows: [["'; drop table t", 2]], row_count: 1}
  - test: is read-only by default
    given: {database: empty.db, query: create table t (n)}
    files: {empty.db: ""}
    real: [sql]
    expect_error: {kind: tool, message: readonly}
