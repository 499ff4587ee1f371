"""This package holds what every other package shares: messages, events, labels, usage, errors and protocols."""
