"""The peers' Python environments, whose pins conflict with ours and each other's."""

import pathlib
import subprocess
import sys

ROOT = pathlib.Path(__file__).parents[1]
OURS = "jax"
_PACKAGES = {
    "drjax": "drjax flax",
    # FedJAX breaks on a later JAX.
    "fedjax": "fedjax==0.0.17 jax==0.4.38 jaxlib==0.4.38 dm-haiku==0.0.13 "
    "optax==0.2.4 chex==0.1.88 flax==0.10.2",
    "torch": "torch==2.13.0 pfl==0.6.0",
}
NAMES = (OURS, "tff", *_PACKAGES)


def _python(name: str) -> pathlib.Path:
    return (ROOT / "bridge" if name == "tff" else ROOT) / f".venv-{name}/bin/python"


def interpreter(name: str) -> str:
    """Returns the environment's Python if it is installed, or else this one."""
    own = _python(name)
    return str(own) if name != OURS and own.exists() else sys.executable


def install(name: str) -> None:
    if name == "tff":
        make = ["make", "-C", ROOT / "bridge", ".venv-tff/ready"]
        subprocess.run([*make, f"PYTHON={sys.executable}"], check=True)
    elif name != OURS:
        python = _python(name)
        subprocess.run([sys.executable, "-m", "venv", python.parents[1]], check=True)
        pip = [python, "-m", "pip", "install", "--quiet"]
        subprocess.run([*pip, *_PACKAGES[name].split()], check=True)
