"""A seeded property test of the step engine: generated workflows, real faults, and a ledger outside the journal."""
