"""This package makes a tool from a function, offers a set of them to a model, and holds the built-in ones."""
