"""`std/sql` against SQLite and a real PostgreSQL server."""

import os
import select
import shutil
import socket
import sqlite3
import subprocess
import tempfile
from contextlib import closing
from pathlib import Path

import psycopg
import pytest

import engine
from support.machines import FakeModel, load_test_machine, write_test_file

SCHEMA = "create table orders (id integer, name text); insert into orders values (1, 'Ada'), (2, 'Bo');"
ENDLESS_QUERY = "with recursive n(i) as (select 1 union all select i + 1 from n) select {} from n"


def run_query(database, query, permissions="{write: allow, http: [127.0.0.1]}", **arguments):
    machine = load_test_machine(f"""
        permissions: {permissions}
        inputs: {{arguments: object}}
        steps: [{{call: std/sql, with: "{{{{ input.arguments }}}}"}}]
    """)
    return machine.run({"arguments": {"database": database, "query": query, **arguments}})


def get_error(database, query, **options):
    with pytest.raises(engine.EngineError) as raised:
        run_query(database, query, **options)
    return raised.value


@pytest.fixture
def sqlite_database():
    with closing(sqlite3.connect("shop.db")) as connection:
        connection.executescript(SCHEMA)
    return "shop.db"


@pytest.fixture(scope="module")
def superuser_url():
    programs = Path(subprocess.check_output(["pg_config", "--bindir"], text=True).strip())
    with tempfile.TemporaryDirectory() as directory, socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port = listener.getsockname()[1]
        listener.close()
        user = "nobody" if os.geteuid() == 0 else None  # the server rejects root
        if user:
            shutil.chown(directory, user)

        def run_program(name, *arguments):
            command = [programs / name, "-D", f"{directory}/data", *arguments]
            subprocess.run(command, user=user, cwd=directory, check=True, stdout=subprocess.DEVNULL)

        run_program("initdb", "--username=admin", "--auth=trust", "--encoding=UTF8", "--locale=C", "--no-sync")
        run_program("pg_ctl", "start", "-l", f"{directory}/log", "-o", f"-h 127.0.0.1 -p {port} -k {directory}")
        try:
            url = f"postgresql://admin@127.0.0.1:{port}/postgres"
            with psycopg.connect(url) as connection:
                connection.execute("create role owner login; grant all on schema public to owner")
            yield url
        finally:
            run_program("pg_ctl", "stop", "--mode=immediate")


@pytest.fixture
def postgres_database(superuser_url):
    url = superuser_url.replace("admin", "owner")
    with psycopg.connect(url) as connection:
        connection.execute(f"drop table if exists orders; {SCHEMA}")
    return url


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.postgres)])
def database(request):
    return request.getfixturevalue(f"{request.param}_database")


def test_parameters_are_bound_as_values(database):
    query = f"select id, name from orders where name like 'A%' or name = {'?' if database == 'shop.db' else '$1'}"
    output = run_query(database, query, parameters=["' or 1=1 --"]).output
    assert output == {"columns": ["id", "name"], "rows": [[1, "Ada"]], "row_count": 1}


@pytest.mark.parametrize(
    "query",
    [
        "delete from orders",
        "with gone as (delete from orders returning id) select * from gone",
        "select 1; commit; delete from orders",
        "attach 'other.db' as other",
        "vacuum into 'other.db'",
        "pragma hard_heap_limit = 1",
    ],
)
def test_default_access_is_read_only(database, query):
    assert get_error(database, query).kind == "tool"
    assert run_query(database, "select count(*) from orders").output["rows"] == [[2]]
    assert not Path("other.db").exists()


def test_write_needs_approval_and_commits(database):
    paused = run_query(database, "delete from orders where id = 1", "{http: [127.0.0.1]}", write=True)
    assert run_query(database, "select count(*) from orders").output["rows"] == [[2]]
    assert engine.resume(paused.run_id, paused.requests[0].approve()).output["row_count"] == 1
    assert run_query(database, "select name from orders").output["rows"] == [["Bo"]]
    assert get_error(database, "delete from orders", permissions="{write: deny}", write=True).kind == "permission"


def test_write_is_rolled_back_if_its_result_exceeds_the_limit(database, monkeypatch):
    monkeypatch.setattr("engine.language.limits.SQL_ROWS", 1)
    assert "limit of 1 rows" in get_error(database, "delete from orders returning id", write=True).message
    assert run_query(database, "select count(*) from orders").output["rows"] == [[2]]


def test_endless_query_reaches_the_row_or_time_limit(database, monkeypatch):
    monkeypatch.setattr("engine.language.limits.SQL_ROWS", 10)
    assert "limit of 10 rows" in get_error(database, ENDLESS_QUERY.format("i")).message
    monkeypatch.setattr("engine.language.limits.SQL_SECONDS", 0.05)
    assert "limit of 0.05 s" in get_error(database, ENDLESS_QUERY.format("count(*)")).message


def test_sqlite_values_and_schema_are_json(sqlite_database):
    output = run_query(sqlite_database, "select x'ff', 9e999, null, :list", parameters={"list": [1]}).output
    assert output["rows"] == [["/w==", "Infinity", None, "[1]"]]
    assert run_query(sqlite_database, "select name from pragma_table_info('orders')").output["rows"] == [
        ["id"],
        ["name"],
    ]


@pytest.mark.parametrize(
    ("database", "permissions", "kind"),
    [
        ("../shop.db", "{}", "permission"),
        (".engine/runs.db", "{}", "permission"),
        ("shop.db", "{read: ['*.txt']}", "permission"),
        ("missing.db", "{}", "tool"),
        ("case.yaml", "{}", "tool"),
        ("mysql://127.0.0.1:{port}/shop", "{}", "tool"),
        ("postgresql://127.0.0.1:{port}/shop", "{http: allow}", "permission"),
        ("postgresql://127.0.0.1:{port}/shop", "{http: deny}", "permission"),
        ("postgresql://127.0.0.1:{port}/shop?hostaddr=127.0.0.1", "{http: [127.0.0.1]}", "tool"),
        ("postgresql://127.0.0.1:{port}x/shop", "{}", "tool"),
    ],
)
def test_database_outside_the_rules_is_rejected(sqlite_database, database, permissions, kind):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        database = database.format(port=listener.getsockname()[1])
        assert get_error(database, "select count(*) from sqlite_schema", permissions=permissions).kind == kind
        assert select.select([listener], [], [], 0)[0] == []  # nothing connected
    assert not Path("missing.db").exists()


def test_model_cannot_set_write(sqlite_database):
    model = FakeModel("Done.")
    load_test_machine("steps: [{ask: Hi, tools: [std/sql]}]").run(model=model)
    assert list(model.requests[0].tools[0].parameters["properties"]) == ["database", "query", "parameters"]


def test_check_warns_about_interpolated_text_but_not_numbers():
    path = write_test_file("""
        inputs: {name: string, n: integer}
        steps: [{call: std/sql, with: {database: a.db, query: "select '{{ input.name }}' limit {{ input.n }}"}}]
    """)
    assert [diagnostic.code for diagnostic in engine.check(path)] == ["interpolated-sql"]


@pytest.mark.postgres
def test_postgres_values_are_exact(postgres_database):
    query = "select 1.50, 10.0, 0.1234567890123456789012, 'NaN'::float, date '2027-01-02', array[1.5], $1::jsonb"
    output = run_query(postgres_database, query, parameters=[{"a": 1}]).output
    assert output["rows"] == [[1.5, 10, "0.1234567890123456789012", "NaN", "2027-01-02", [1.5], {"a": 1}]]


@pytest.mark.postgres
def test_postgres_superuser_is_rejected_for_read_only_access(superuser_url):
    assert "superuser" in get_error(superuser_url, "select 1").message
