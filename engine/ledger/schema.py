"""The store's tables, as the statements that upgrade each format to the next. A new store executes them all."""

# `pins` holds snapshots by hash, and `pinned` the runs that use each. A turn with `afresh` replaces the earlier ones.
_FORMAT_1 = (
    """CREATE TABLE runs (
        number INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT NOT NULL UNIQUE, machine TEXT NOT NULL, status TEXT NOT NULL,
        started REAL NOT NULL, updated REAL NOT NULL, seconds REAL NOT NULL, usage BLOB NOT NULL,
        session TEXT, owner TEXT, head BLOB
    )""",
    "CREATE INDEX running ON runs (owner) WHERE owner IS NOT NULL",
    """CREATE TABLE records (
        id INTEGER PRIMARY KEY, -- the run's number in the high 32 bits, the record's seq in the low 32 bits
        at REAL, kind TEXT, outcome TEXT, address TEXT, request BLOB, data BLOB, spend BLOB, seconds REAL, chain BLOB
    )""",
    "CREATE TABLE pins (hash TEXT PRIMARY KEY, data BLOB NOT NULL)",
    "CREATE TABLE pinned (run INTEGER, hash TEXT, PRIMARY KEY (run, hash)) WITHOUT ROWID",
    """CREATE TABLE turns (
        version INTEGER PRIMARY KEY AUTOINCREMENT, session TEXT NOT NULL, conversation TEXT NOT NULL, run TEXT NOT NULL,
        afresh INTEGER NOT NULL, messages BLOB NOT NULL
    )""",
    "CREATE INDEX conversations ON turns (session, conversation)",
)

# Each `run` column is a `runs.number`, and each time is in seconds since the Unix epoch.
_FORMAT_2 = (
    # The time from which a stopped run can continue without a reply.
    "CREATE TABLE deadlines (run INTEGER PRIMARY KEY, due REAL NOT NULL, machine TEXT NOT NULL)",
    "CREATE INDEX deadlines_by_due ON deadlines (due)",
    "CREATE INDEX deadlines_by_machine ON deadlines (machine, due)",
    # `id` is the sender's deduplication key. `record` is the seq of the record that consumed the signal.
    """CREATE TABLE signals (
        number INTEGER PRIMARY KEY AUTOINCREMENT, run INTEGER NOT NULL, name TEXT NOT NULL, id TEXT,
        received REAL NOT NULL, payload BLOB NOT NULL, record INTEGER, UNIQUE (run, id)
    )""",
    "CREATE INDEX buffered_signals ON signals (run, name) WHERE record IS NULL",
    # Requests to cancel a run that a process is executing.
    "CREATE TABLE cancellations (run INTEGER PRIMARY KEY)",
    # The latest tick that was claimed for each schedule, and the id of its run, which may not exist yet.
    "CREATE TABLE ticks (schedule TEXT PRIMARY KEY, tick REAL NOT NULL, run_id TEXT) WITHOUT ROWID",
    # The version that a turn's run had read, and that run's number. Both are null in a turn of format 1.
    "ALTER TABLE turns ADD COLUMN base INTEGER",
    "ALTER TABLE turns ADD COLUMN run_number INTEGER",
    # How many messages of the run's earlier rows precede those of this row.
    "ALTER TABLE turns ADD COLUMN retained INTEGER NOT NULL DEFAULT 0",
    # Format 1 stored a cancellation as an interruption with this error.
    """UPDATE runs SET status = 'cancelled' WHERE status = 'interrupted' AND (
        SELECT kind = 'end' AND instr(CAST(data AS TEXT), '"message":"the run was cancelled"') FROM records
        WHERE id BETWEEN number << 32 AND (number << 32) + 0xFFFFFFFF ORDER BY id DESC LIMIT 1
    )""",
)

# Item N upgrades format N to format N + 1. The statements of a released format never change.
MIGRATIONS = (_FORMAT_1, _FORMAT_2)
