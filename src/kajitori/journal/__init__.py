"""The journal stores runs and their events, in SQLite or in PostgreSQL."""
