"""Text extraction, chunks and the word index. Nothing here is public API."""
