"""Runs on many machines: Temporal delivers "advance this run", and the journal in PostgreSQL is the record."""
