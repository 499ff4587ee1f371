"""The Slack channel's ledger. On SQLite the same tables are a file of their own, so the SQL suits both."""

TABLES = """
    CREATE TABLE IF NOT EXISTS slack_turns (
        app TEXT NOT NULL,                       -- the workspace and the bot
        run TEXT NOT NULL,
        member TEXT NOT NULL, "user" TEXT NOT NULL, thread TEXT NOT NULL, language TEXT NOT NULL,
        channel TEXT NOT NULL, thread_ts TEXT, ts TEXT,
        added DOUBLE PRECISION NOT NULL,
        closed DOUBLE PRECISION,                 -- NULL while it is at work or waits for a person
        PRIMARY KEY (app, run)
    );
    CREATE INDEX IF NOT EXISTS slack_turns_by_closing ON slack_turns (app, closed);
    CREATE INDEX IF NOT EXISTS slack_turns_by_thread ON slack_turns (app, thread);

    CREATE TABLE IF NOT EXISTS slack_posts (
        app TEXT NOT NULL,
        key TEXT NOT NULL,
        run TEXT NOT NULL, channel TEXT NOT NULL, thread_ts TEXT, ts TEXT, pause TEXT,
        begun DOUBLE PRECISION NOT NULL,
        PRIMARY KEY (app, key)
    );
    CREATE INDEX IF NOT EXISTS slack_posts_by_run ON slack_posts (app, run);
    CREATE INDEX IF NOT EXISTS slack_posts_by_ts ON slack_posts (app, channel, ts);
"""
