"""Tools: making one from a function, offering a set to a model, and the built-in ones for files."""
