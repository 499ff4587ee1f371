"""This module defines the tables of a SQLite journal. A released migration is never edited: add another."""

from __future__ import annotations

import contextlib
import sqlite3

from kajitori.core.errors import JournalError

APPLICATION_ID = 0x4B414A49  # "KAJI"
_PAGE_BYTES = 1_024  # a row longer than this fills whole pages, and each empty table or index takes one

_SEARCH_TEXT = """
    CREATE TABLE search_spaces (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        user TEXT,                               -- NULL for what everyone shares
        collection TEXT NOT NULL,
        epoch INTEGER NOT NULL                   -- drawn again at each removal: copies in memory are stale
    );
    CREATE INDEX search_spaces_by_name ON search_spaces (user, collection);

    CREATE TABLE search_sources (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        space INTEGER NOT NULL,
        name TEXT NOT NULL,
        stamp TEXT NOT NULL,
        label TEXT NOT NULL,
        metadata TEXT NOT NULL,
        time TEXT,                               -- ISO 8601, in the zone it was given in
        sequence TEXT,                           -- the conversation that it is a message of
        speaker TEXT NOT NULL,
        UNIQUE (space, name)
    );
    CREATE INDEX search_sources_by_sequence ON search_sources (space, sequence) WHERE sequence IS NOT NULL;

    CREATE TABLE search_chunks (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        space INTEGER NOT NULL,
        source INTEGER NOT NULL,
        previous INTEGER NOT NULL,               -- the chunk before it in its conversation, or 0
        length INTEGER NOT NULL,                 -- in terms
        asks INTEGER NOT NULL,                   -- whether it ends in a question
        timed INTEGER NOT NULL,                  -- whether it says when something happens
        seconds REAL, day INTEGER,               -- the source's time, and the date where it was written
        title TEXT NOT NULL, headings TEXT NOT NULL, place TEXT NOT NULL, kinds TEXT NOT NULL,
        text TEXT NOT NULL
    );
    CREATE INDEX search_chunks_by_space ON search_chunks (space);
    CREATE INDEX search_chunks_by_source ON search_chunks (source);
"""
_FTS5 = """
    -- Terms arrive ready-made, each behind the number of its space, so no two spaces share a count.
    CREATE VIRTUAL TABLE search_words USING fts5(terms, tokenize = ascii, columnsize = 0);
    CREATE VIRTUAL TABLE search_counts USING fts5vocab(search_words, row);
    CREATE VIRTUAL TABLE search_places USING fts5vocab(search_words, instance);
"""
_SEARCH_VECTORS = """
    CREATE TABLE search_vectors (
        n INTEGER PRIMARY KEY AUTOINCREMENT,
        space INTEGER NOT NULL,
        chunk INTEGER NOT NULL,
        model TEXT NOT NULL,
        vector BLOB NOT NULL,                    -- a signed byte for each dimension
        UNIQUE (chunk, model)
    );
    CREATE INDEX search_vectors_by_space ON search_vectors (space, model);
"""
_SEARCH_WORDS = """
    -- Not FTS5, which keeps the terms of a removed text until it has rewritten the whole index.
    -- A space's terms are sorted within blocks, so that adding a text writes to few pages. Only the last one grows.
    CREATE TABLE search_blocks (id INTEGER PRIMARY KEY, space INTEGER NOT NULL, size INTEGER NOT NULL);
    CREATE INDEX search_blocks_by_space ON search_blocks (space);
    CREATE TABLE search_words (
        block INTEGER NOT NULL, term TEXT NOT NULL, chunk INTEGER NOT NULL, uses INTEGER NOT NULL,
        PRIMARY KEY (block, term, chunk)
    ) WITHOUT ROWID;
    CREATE TABLE search_terms (chunk INTEGER PRIMARY KEY, block INTEGER NOT NULL, terms TEXT NOT NULL);
"""
INDEX_TABLES = _SEARCH_TEXT + _SEARCH_VECTORS + _SEARCH_WORDS
"""The whole of an index that is not in a journal."""

_WORDS_OUT_OF_FTS5 = f"""
    CREATE TABLE old_words AS
        SELECT c.id AS chunk, space, min(c.id) OVER (PARTITION BY space, part) AS block, length,
            '["' || replace(substr(replace(terms, ' ' || space || 'x', ' '), 2), ' ', '","') || '"]' AS terms
        FROM (
            SELECT id, space, length, sum(length) OVER (PARTITION BY space ORDER BY id) / 50000 AS part
            FROM search_chunks
        ) c JOIN search_words w ON w.rowid = c.id;
    DROP TABLE search_counts; DROP TABLE search_places; DROP TABLE search_words;
    {_SEARCH_WORDS}
    INSERT INTO search_blocks SELECT block, space, sum(length) FROM old_words GROUP BY block;
    INSERT INTO search_words SELECT block, value, chunk, count(*) FROM old_words, json_each(terms)
        WHERE value != '' GROUP BY block, value, chunk;
    INSERT INTO search_terms
        SELECT chunk, block, (SELECT group_concat(value, ' ') FROM (SELECT DISTINCT value FROM json_each(terms)))
        FROM old_words ORDER BY chunk;
    DROP TABLE old_words;
"""

ERASURE_TABLES = """
    -- Tombstones whose text is not all gone yet.
    CREATE TABLE erasures (run INTEGER PRIMARY KEY, job TEXT NOT NULL, user TEXT);

    -- What is kept of an erased run. Its seal is the run's `head`.
    CREATE TABLE remains (
        run INTEGER PRIMARY KEY,
        agent TEXT NOT NULL,
        owner BLOB NOT NULL, holder BLOB NOT NULL,  -- keyed hashes of the user, and of who answers for them
        entries BLOB NOT NULL,                   -- of the audit log
        anchor BLOB NOT NULL                     -- the link that the run's chain must reach
    );

    -- The usage of the events that were erased, under their ids.
    CREATE TABLE spent (id INTEGER PRIMARY KEY, time REAL NOT NULL, kind TEXT NOT NULL, data TEXT NOT NULL);
"""

_FINDING_WHAT_TO_ERASE = """
    -- The messages that were made from other runs.
    CREATE TABLE derivations (
        source TEXT NOT NULL, event INTEGER NOT NULL, reason TEXT NOT NULL, PRIMARY KEY (source, event)
    ) WITHOUT ROWID;
    CREATE INDEX derivations_by_event ON derivations (event);
    INSERT OR IGNORE INTO derivations
        SELECT value, derived.id, json_extract(data, '$.reason') FROM (
            SELECT id, CASE WHEN json_valid(CAST(payload AS TEXT)) THEN CAST(payload AS TEXT) END AS data
            FROM events WHERE kind = 'message' AND instr(payload, CAST('"derived_from":' AS BLOB)) > 0
        ) AS derived, json_each(data, '$.derived_from');

    CREATE INDEX runs_alive ON runs (created) WHERE NOT erased;
    CREATE INDEX runs_by_user ON runs (user) WHERE user IS NOT NULL;
    CREATE INDEX memory_runs_by_user ON memory_runs (user);
    CREATE INDEX memory_updates_by_run ON memory_updates (run) WHERE run IS NOT NULL;
    CREATE INDEX search_sources_by_run ON search_sources (space, json_extract(metadata, '$.run'));

    ALTER TABLE vault ADD holder BLOB;           -- for an end user, a hash of who answers for them
    CREATE INDEX vault_unforgotten ON vault (owner) WHERE sealed IS NOT NULL;
    CREATE INDEX vault_by_holder ON vault (holder) WHERE holder IS NOT NULL;
"""

MCP_TABLES = """
    -- The definitions of MCP servers, as first used or as accepted since. The three digests hold no key.
    CREATE TABLE mcp_pins (
        id TEXT PRIMARY KEY,                     -- a digest of what the entry runs or reaches
        shape TEXT NOT NULL,                     -- the same, without whatever could be a key
        origin TEXT NOT NULL,                    -- a digest of the entry's project and name
        name TEXT NOT NULL,
        pins TEXT NOT NULL,
        accepted DOUBLE PRECISION NOT NULL
    );

    -- Each user's OAuth tokens for MCP servers, sealed under the vault's key.
    CREATE TABLE mcp_logins (
        "user" TEXT NOT NULL,
        key TEXT NOT NULL,
        sealed BLOB NOT NULL,
        expires DOUBLE PRECISION,
        PRIMARY KEY ("user", key)
    );
"""

MENTIONS = """
    -- The placeholders in each run. Run 0 stands for those that were written before this was kept.
    CREATE TABLE mentions (
        run BIGINT NOT NULL, owner BLOB NOT NULL, kind TEXT NOT NULL, number BIGINT NOT NULL,
        PRIMARY KEY (run, owner, kind, number)
    );
    CREATE INDEX mentions_by_value ON mentions (owner, kind, number);
    INSERT INTO mentions SELECT 0, owner, kind, number FROM vault WHERE sealed IS NOT NULL;
"""

FOLDS = """
    -- What was folded from a thread's turns, or from a note's updates. `journal/folds.py` keeps it.
    CREATE TABLE folds (
        "user" TEXT NOT NULL,
        thread TEXT NOT NULL,                    -- a digest
        name TEXT NOT NULL,
        token TEXT NOT NULL,
        n BIGINT, seq BIGINT, release TEXT, state BLOB,  -- NULL while it is only reserved
        PRIMARY KEY ("user", thread, name)
    );
"""

MIGRATIONS = (
    """
    -- An index over the events, and the state of ownership. It holds nothing that a run needs to resume.
    CREATE TABLE runs (
        n INTEGER PRIMARY KEY,
        id TEXT NOT NULL UNIQUE,
        name TEXT, user TEXT, thread TEXT,       -- NULL once erased
        parent TEXT,                             -- the run that this one is a sub-agent of
        base TEXT, base_seq INTEGER,             -- where a fork branched off
        previous TEXT, previous_seq INTEGER,     -- the turn before this one in its thread
        status TEXT NOT NULL,
        created REAL NOT NULL,
        imported INTEGER NOT NULL DEFAULT 0,
        erased INTEGER NOT NULL DEFAULT 0,
        fence INTEGER NOT NULL DEFAULT 0,        -- raised by each new owner, checked at each append
        mail INTEGER NOT NULL DEFAULT 0,         -- the number of the newest command in the inbox
        sealed INTEGER NOT NULL DEFAULT 0,       -- the owner is finishing and takes no more messages
        head BLOB                                -- the chain at the last change of status
    );
    CREATE INDEX runs_by_thread ON runs (user, thread) WHERE thread IS NOT NULL;
    CREATE INDEX runs_by_parent ON runs (parent) WHERE parent IS NOT NULL;
    CREATE INDEX runs_by_previous ON runs (previous) WHERE previous IS NOT NULL;
    CREATE INDEX runs_by_base ON runs (base) WHERE base IS NOT NULL;

    CREATE TABLE events (
        id INTEGER PRIMARY KEY,                  -- runs.n * 2^32 + seq, so an append writes one b-tree
        version INTEGER NOT NULL,
        kind TEXT NOT NULL,
        step TEXT NOT NULL,
        time REAL NOT NULL,
        digest BLOB NOT NULL,
        chain BLOB NOT NULL,
        salt BLOB, payload BLOB                  -- NULL once erased
    );

    CREATE TABLE inbox (
        n INTEGER PRIMARY KEY AUTOINCREMENT,
        run INTEGER NOT NULL REFERENCES runs,
        id TEXT NOT NULL,
        kind TEXT NOT NULL,
        payload BLOB,                            -- NULL once it has become an event
        UNIQUE (run, id)
    );
    """,
    """
    -- The values behind placeholders. A forgotten one keeps its row, so that its number is never given again.
    CREATE TABLE vault (
        owner BLOB NOT NULL,                     -- a hash of the user
        kind TEXT NOT NULL,
        number INTEGER NOT NULL,
        fingerprint BLOB, sealed BLOB,           -- NULL once forgotten
        PRIMARY KEY (owner, kind, number)
    );
    CREATE UNIQUE INDEX vault_by_value ON vault (fingerprint) WHERE fingerprint IS NOT NULL;
    """,
    """
    -- The runs whose messages are for recall, and how far each has been indexed.
    CREATE TABLE memory_runs (run TEXT PRIMARY KEY, user TEXT NOT NULL, seq INTEGER NOT NULL, done INTEGER NOT NULL);
    CREATE INDEX memory_runs_waiting ON memory_runs (user) WHERE NOT done;

    CREATE TABLE memory_titles (user TEXT NOT NULL, thread TEXT NOT NULL, title TEXT NOT NULL, UNIQUE (user, thread));

    -- Working memory is the fold of these, so that updates merge and a deleted run takes its own away.
    CREATE TABLE memory_updates (
        n INTEGER PRIMARY KEY AUTOINCREMENT,
        user TEXT NOT NULL,
        thread TEXT NOT NULL,                    -- empty for a note of the user's
        name TEXT NOT NULL,
        run TEXT,                                -- NULL for a person's edit
        step TEXT UNIQUE,
        time REAL NOT NULL,
        label TEXT NOT NULL,
        changes TEXT NOT NULL
    );
    CREATE INDEX memory_updates_by_note ON memory_updates (user, name, thread);

    -- One for each run of the observer or the reflector.
    CREATE TABLE memory_batches (
        n INTEGER PRIMARY KEY AUTOINCREMENT,
        user TEXT NOT NULL,
        thread TEXT NOT NULL,
        run TEXT NOT NULL UNIQUE,
        kind TEXT NOT NULL,
        upto TEXT NOT NULL,                      -- the last turn that it covers
        observations TEXT                        -- NULL until they are adopted
    );
    CREATE INDEX memory_batches_by_thread ON memory_batches (user, thread);
    """,
    _SEARCH_TEXT + _FTS5 + _SEARCH_VECTORS,
    """
    -- The requests to /v1 that have had no answer, and that their clients may send again.
    CREATE TABLE open_requests (
        request TEXT NOT NULL,                   -- a keyed hash of the user and the body
        suffix TEXT NOT NULL,                    -- the end of the id of its run, which may not exist yet
        retries INTEGER NOT NULL,                -- the client's count, at its latest try
        waiting INTEGER NOT NULL,                -- whether that try is still connected
        time REAL NOT NULL,                      -- when that was last seen, or else when the next try is due
        PRIMARY KEY (request, suffix)
    );
    """,
    MCP_TABLES,
    ERASURE_TABLES + _FINDING_WHAT_TO_ERASE + _WORDS_OUT_OF_FTS5,
    MENTIONS,
    FOLDS,
)
ERASURE_FORMAT = 7
"""The first that has `ERASURE_TABLES`, and whose file can give space back without being rewritten."""


def migrate(connection: sqlite3.Connection, advice: str) -> None:
    """Updates the tables. The caller holds the lock that keeps other processes from migrating at the same time."""
    (version,) = connection.execute("PRAGMA user_version").fetchone()
    (application,) = connection.execute("PRAGMA application_id").fetchone()
    if application != APPLICATION_ID and connection.execute("SELECT 1 FROM sqlite_master").fetchone():
        raise JournalError(f"it is another program's database. {advice}")
    if version > len(MIGRATIONS):
        raise JournalError(
            f"it has format {version}, and this kajitori reads up to {len(MIGRATIONS)}. Upgrade kajitori"
        )
    connection.execute(f"PRAGMA page_size = {_PAGE_BYTES}")  # only a new file takes it
    if version < ERASURE_FORMAT:
        connection.execute("PRAGMA auto_vacuum = INCREMENTAL")
    connection.execute("PRAGMA journal_mode = WAL")
    if 0 < version < ERASURE_FORMAT:
        # Only a rewritten file takes it. On a disk too full for that, free pages are merely used again.
        with contextlib.suppress(sqlite3.OperationalError):
            connection.execute("VACUUM")
    add_tables(connection, version)


def add_tables(connection: sqlite3.Connection, version: int) -> None:
    for number, script in enumerate(MIGRATIONS[version:], version + 1):
        connection.executescript(
            f"BEGIN IMMEDIATE; {script}"
            f"PRAGMA application_id = {APPLICATION_ID}; PRAGMA user_version = {number}; COMMIT;"
        )
