"""This package extracts text, cuts it into chunks and indexes them. Nothing here is public API."""
