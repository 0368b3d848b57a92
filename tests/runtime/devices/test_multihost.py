"""What hosts tell each other, with one host. `test_processes` has several."""

import pytest

from tests import ways
from tff_xla._src.runtime.devices import multihost


@pytest.mark.parametrize("message", [None, list(range(100))], ids=["short", "long"])
def test_a_message_arrives_whole(message):
    assert multihost.exchange(ways.mesh(2), "test", message) == {0: message}


def test_one_host_has_the_whole_cohort():
    mesh = ways.mesh(2)
    assert multihost.shares(mesh, 7) == [(range(7), mesh.size, {0})]
