"""This package has the routes, one module for each kind of thing."""
