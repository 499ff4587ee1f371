"""Each module here is one command: `configure(parser)` adds its flags and names its handlers.

A module is imported before the arguments and `.env` are read, so it loads nothing heavy. Handlers reach public names
through the package, as in `kajitori.runs.get`, which loads each on first use. They import the rest themselves.
"""
