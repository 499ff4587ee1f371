"""Each module here is one command: `configure(parser)` adds its flags and names its handlers.

A module is imported before the arguments and `.env` are read, so its handlers import whatever is heavy or optional.
"""
