"""The manual's code that needs TFF."""

import operator
import pathlib
import re
import subprocess
import sys
import textwrap

import tensorflow_federated as tff
from comparing import run

from tff_xla_bridge._src import interpreter

ROOT = pathlib.Path(__file__).parents[2]

THEN = """
print(tff.tensorflow.computation(lambda x: x + 1)(1))
print(type(tff.framework.get_context_stack().current).__module__)
"""


def code_of(page, marker="import tensorflow_federated"):
    text = (ROOT / page).read_text("utf-8")
    blocks = map(textwrap.dedent, re.findall("```python\n(.*?) *```", text, re.S))
    return "\n".join(x for x in blocks if marker in x)


def test_the_added_line_moves_a_program_to_the_bridge():
    code = code_of("docs/bridge.md")
    result, module = subprocess.check_output(
        [sys.executable, "-c", code + THEN]
    ).split()
    assert result == b"2"
    assert module.startswith(b"tff_xla_bridge.")


def test_a_process_trains_on_native_and_then_without_tff(native, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run(native, exec, code_of("docs/from-tff.md"), {})
    loading = code_of("docs/from-tff.md", "tff_xla.load(")
    assert "assert" in loading
    command = interpreter.find(None), "-c", loading
    subprocess.run(command, env=interpreter.environment(), check=True)


def test_tff_has_the_names_that_are_put_beside_ours():
    page = (ROOT / "docs/from-tff.md").read_text("utf-8")
    names = re.findall(r"`([\w.]+)`", "".join(re.findall(r"^\|[^|]*", page, re.M)))
    assert len(names) > 20
    for name in names:
        home = tff if name.startswith("tff.") else tff.learning
        assert callable(operator.attrgetter(name.removeprefix("tff."))(home))
