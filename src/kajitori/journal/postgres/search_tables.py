"""The search index in PostgreSQL."""

TABLES = ""
