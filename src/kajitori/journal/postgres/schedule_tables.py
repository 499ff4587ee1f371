"""What the fleet's schedules run. Temporal is told only a schedule's name and its times."""

TABLES = """
    CREATE TABLE schedules (
        name TEXT PRIMARY KEY,
        "user" TEXT NOT NULL,
        queue TEXT NOT NULL,
        job BYTEA NOT NULL,                      -- JSON with a version: the agent, its input, the cron lines
        served DOUBLE PRECISION NOT NULL,        -- no slot at or before this moment is due
        run TEXT                                 -- of the latest slot
    );
"""
