"""What erasing needs in PostgreSQL. `journal/schema.py` says what the columns are for."""

TABLES = r"""
    CREATE TABLE erasures (run BIGINT PRIMARY KEY, job TEXT NOT NULL, "user" TEXT COLLATE "C");
    CREATE TABLE remains (
        run BIGINT PRIMARY KEY,
        agent TEXT NOT NULL,
        owner BYTEA NOT NULL, holder BYTEA NOT NULL,
        entries BYTEA NOT NULL,
        anchor BYTEA NOT NULL
    );
    CREATE TABLE spent (id BIGINT PRIMARY KEY, time DOUBLE PRECISION NOT NULL, kind TEXT NOT NULL, data TEXT NOT NULL);

    CREATE TABLE derivations (
        source TEXT COLLATE "C" NOT NULL,
        event BIGINT NOT NULL,
        reason TEXT NOT NULL,
        PRIMARY KEY (source, event)
    );
    CREATE INDEX derivations_by_event ON derivations (event);
    INSERT INTO derivations
        SELECT DISTINCT source, id, coalesce(data ->> 'reason', '') FROM (
            SELECT id, search_json(convert_from(payload, 'UTF8')) AS data FROM events
            WHERE kind = 'message' AND instr(payload, '"derived_from":') > 0 OFFSET 0
        ) AS derived, jsonb_array_elements_text(data -> 'derived_from') AS source WHERE length(source) <= 128;

    CREATE INDEX runs_alive ON runs (created, n) WHERE NOT erased;
    CREATE INDEX runs_by_user_in_order ON runs ("user", n) WHERE "user" IS NOT NULL;
    DROP INDEX runs_by_user;
    CREATE INDEX memory_runs_by_user ON memory_runs ("user");
    CREATE INDEX memory_updates_by_run ON memory_updates (run) WHERE run IS NOT NULL;
    CREATE INDEX search_sources_by_run ON search_sources (space, substring(metadata, '"run":"([^"]{1,128})"'));

    ALTER TABLE vault ADD holder BYTEA;
    CREATE INDEX vault_by_holder ON vault (holder) WHERE holder IS NOT NULL;

    ALTER TABLE erasures ALTER "user" SET STATISTICS 0;
"""
