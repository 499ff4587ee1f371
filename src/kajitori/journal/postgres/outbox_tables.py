"""The outbox, through which runs reach the fleet, and the little else that workers share."""

TABLES = """
    -- A row for each run that workers execute. It says that the run is due, and never how it stands.
    CREATE TABLE outbox (
        run text COLLATE "C" PRIMARY KEY REFERENCES runs (id) ON DELETE CASCADE,
        queue text NOT NULL,
        urgent boolean NOT NULL,                 -- another run started it, and may be waiting for it
        asked bigint NOT NULL DEFAULT 1,         -- raised by each submission, wake and resume
        sent bigint NOT NULL DEFAULT 0,          -- how many of those Temporal has been told of
        served bigint NOT NULL DEFAULT 0,        -- and how many a worker has dealt with
        asked_at timestamptz NOT NULL DEFAULT now(),
        wake_at timestamptz,                     -- the first deadline of a paused run
        check_at timestamptz,                    -- when a worker next makes sure that Temporal has it
        resume_seq bigint,                       -- the last event, when someone asked for it to be resumed
        overrides bytea,                         -- and what they changed
        halt text,                               -- its parent has stopped it, sparing this
        tries integer NOT NULL DEFAULT 0,        -- executions since it last finished a step
        all_tries integer NOT NULL DEFAULT 0,    -- and since it last came to rest
        lacked_at timestamptz                    -- since when it has met only workers without its code
    );
    CREATE INDEX outbox_to_check ON outbox (queue, check_at) WHERE check_at IS NOT NULL;

    CREATE TABLE fleet_queues (queue text PRIMARY KEY, polled_at timestamptz NOT NULL);

    -- When the next model call under each limit may start.
    CREATE TABLE fleet_rates (name text PRIMARY KEY, free_at timestamptz NOT NULL);
"""
