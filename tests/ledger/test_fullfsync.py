from contextlib import closing
from pathlib import Path

from engine.ledger.database import open_database


def test_store_requests_full_fsync():
    with closing(open_database(Path("runs.db"))) as connection:
        assert connection.execute("PRAGMA fullfsync").fetchone() == (1,)
