import contextlib

import pytest

from tests.operations.control_plane import ControlPlane


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    with contextlib.ExitStack() as exits:
        yield ControlPlane(exits, tmp_path_factory.mktemp("kubernetes"))
