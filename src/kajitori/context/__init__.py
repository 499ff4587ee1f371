"""This package computes what the model sees, as a pure function of the journal."""
