"""This package treats the run input packet as data: it reads, interprets, renders and lints one."""
