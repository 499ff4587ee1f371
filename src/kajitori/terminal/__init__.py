"""This package is the toolkit that commands are written with: flags, output, progress and questions."""
