"""What the model sees, as a pure function of the journal."""
