"""Rewrites the table in `docs/pytorch-ops.md` from the rules: `make ops-table`."""

from tff_xla._src.frontends import listings
from tff_xla._src.frontends.torch import ops


def updated(page: str) -> str:
    names = {name.partition(".")[0] for name in ops.RULES} - {"tff_xla"}
    groups: dict[str, list[str]] = {}
    for name in sorted(names, key=lambda name: (name.lstrip("_"), name)):
        groups.setdefault(name.lstrip("_")[0].upper(), []).append(f"`{name}`")
    return listings.with_table(page, "Initial", groups)


if __name__ == "__main__":
    listings.main(updated)
