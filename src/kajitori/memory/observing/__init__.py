"""This package keeps a log of dated observations that takes the place of a long thread's messages."""
