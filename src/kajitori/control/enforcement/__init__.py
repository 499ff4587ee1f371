"""This package puts a packet to work: its tools, its limits, its checks, and when it rebuilds the context."""
