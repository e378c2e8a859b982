import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

from engine import UsageError
from engine.ledger import database
from engine.ledger.schema import MIGRATIONS
from engine.ledger.store import RunStore

FORMAT_1_DIRECTORY = Path(__file__).parents[1] / "formats" / "store" / "home"


@pytest.fixture
def data_directory(tmp_path):
    return shutil.copytree(FORMAT_1_DIRECTORY, tmp_path / "format_1")


def query_database(data_directory, sql):
    with closing(sqlite3.connect(data_directory / database.DATABASE_FILENAME)) as connection:
        return connection.execute(sql).fetchall()


def test_migration_keeps_every_record_and_marks_only_cancelled_runs(data_directory):
    records = query_database(data_directory, "SELECT * FROM records")
    statuses = dict(query_database(data_directory, "SELECT id, status FROM runs"))
    RunStore(data_directory)
    assert query_database(data_directory, "PRAGMA user_version") == [(database.FORMAT_VERSION,)]
    assert query_database(data_directory, "SELECT * FROM records") == records
    assert dict(query_database(data_directory, "SELECT id, status FROM runs")) == statuses | {"cancelled": "cancelled"}


def test_migrated_store_has_the_columns_and_indexes_of_a_new_store(data_directory, tmp_path):
    sql = "SELECT m.name, c.name FROM sqlite_master m LEFT JOIN pragma_table_info(m.name) c ORDER BY 1, 2"
    assert RunStore(data_directory).execute_query(sql) == RunStore(tmp_path / "new").execute_query(sql)


def test_concurrent_connections_migrate_once(data_directory):
    with ThreadPoolExecutor(8) as executor:
        stores = list(executor.map(RunStore, [data_directory] * 8))
    assert {store.get_run("cancelled").status for store in stores} == {"cancelled"}


def test_failed_migration_leaves_format_1_intact(data_directory, monkeypatch):
    schema = query_database(data_directory, "SELECT * FROM sqlite_master")
    monkeypatch.setattr(database, "MIGRATIONS", (*MIGRATIONS, ("SELECT * FROM missing_table",)))
    with pytest.raises(UsageError, match="missing_table"):
        RunStore(data_directory)
    assert query_database(data_directory, "PRAGMA user_version") == [(1,)]
    assert query_database(data_directory, "SELECT * FROM sqlite_master") == schema
