"""This package has what an agent is told before it starts: a structured prompt, a project's rules, and skills."""
