import importlib.util

import pytest

# `make test-torch` runs these.
collect_ignore_glob = [] if importlib.util.find_spec("torch") else ["*"]


@pytest.fixture(autouse=True)
def _in_a_context(compiled):
    pass
