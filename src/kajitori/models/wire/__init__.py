"""This package holds the wire formats of hosted models. Everything here is pure: data in, bytes out, and back."""
