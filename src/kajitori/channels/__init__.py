"""This package holds the places other than the terminal where people talk to an agent."""
