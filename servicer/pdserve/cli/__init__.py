"""The `pdserve` command line: each command's flags, their checks, and what it prints."""
