"""This package indexes documents once, for people and agents to search by words and by meaning."""

from kajitori.memory.knowledge.knowledge import Knowledge
from kajitori.memory.knowledge.records import Added, Document, NotAdded, Passage, Passages

__all__ = ["Added", "Document", "Knowledge", "NotAdded", "Passage", "Passages"]
