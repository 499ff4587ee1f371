"""An exception and what hangs off it, as bounded JSON without credentials, and back.

A value that is not a JSON scalar or a list is a node: an object whose `is` names its kind. Errors, responses
and requests stand once in a table, and nodes refer to them by position, so chains may share and loop.
"""
