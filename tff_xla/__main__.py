"""`python -m tff_xla` prints what a bug report needs."""

from tff_xla._src.entry_points import self_check

if __name__ == "__main__":
    raise SystemExit(self_check.main())
