"""The outbox, through which runs reach the fleet."""

TABLES = ""
