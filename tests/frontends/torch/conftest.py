import importlib.util

# `make test-torch` runs these.
collect_ignore_glob = [] if importlib.util.find_spec("torch") else ["*"]
