"""The commands that call a running router, or plan one."""
