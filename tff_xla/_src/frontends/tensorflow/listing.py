"""Rewrites the table of ops in `docs/ops.md` from the rules: `make ops-table`."""

from tff_xla._src.frontends import listings
from tff_xla._src.frontends.tensorflow import ops


def updated(page: str) -> str:
    families = {key.replace("_", " "): x for key, x in ops.supported().items()}
    return listings.with_table(page, "Family", families)


if __name__ == "__main__":
    listings.main(updated)
