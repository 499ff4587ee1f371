"""The step engine makes code durable: it records each step in the journal, and performs it at most once."""
