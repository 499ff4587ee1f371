"""This package gives a client to everything that speaks HTTP, and a socket to everything that serves it."""
