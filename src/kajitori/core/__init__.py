"""This package holds the vocabulary that every other package shares: messages, events, labels, usage, errors and
protocols."""
