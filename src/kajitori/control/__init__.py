"""This package holds the rules that hold in code, whatever the model does."""
