"""Logs, traces, and the probes that every process serves."""
