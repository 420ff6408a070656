"""The programs that measure, check and plan a fleet from outside, or send it a batch."""
