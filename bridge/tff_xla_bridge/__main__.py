"""`python -m tff_xla_bridge`, which runs an unchanged program on the bridge."""

from tff_xla_bridge._src.command import main

if __name__ == "__main__":
    main.main()
