"""This package keeps the journal in PostgreSQL."""
