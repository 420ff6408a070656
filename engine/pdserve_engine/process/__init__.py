"""An engine's processes and tasks, the device that they run on, and the link between their hosts."""
