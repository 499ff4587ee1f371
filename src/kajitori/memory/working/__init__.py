"""Working memory is a note that the agent keeps up to date, as a log of changes that merge field by field."""
