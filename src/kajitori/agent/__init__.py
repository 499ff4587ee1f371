"""This package defines agents and workflows, and holds the one loop that an agent runs."""
