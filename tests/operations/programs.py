"""Starts the outside programs that these tests need."""

import shutil

from pdserve.cli.up.children import Child
from scripts.processes import wait_until


def find(name):
    path = shutil.which(name)
    assert path, f"{name} is not on the PATH. docs/development.md says how to install it."
    return path


def start(exits, folder, name, flags, ready=lambda: True):
    child = Child(name, [find(name), *flags], folder / f"{name}.log")
    exits.callback(child.kill)

    def serves():
        assert child.alive, "\n".join(child.tail()[-20:])
        return ready()

    wait_until(serves, 180, name)
