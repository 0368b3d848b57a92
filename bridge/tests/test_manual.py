"""The manual's code that needs TFF."""

import pathlib
import re
import subprocess
import sys
import textwrap

from tensorflow_federated.proto.v0 import computation_pb2

THEN = """
print(tff.tensorflow.computation(lambda x: x + 1)(1))
print(type(tff.framework.get_context_stack().current).__module__)
"""


def code_of(page):
    text = (pathlib.Path(__file__).parents[2] / page).read_text("utf-8")
    blocks = map(textwrap.dedent, re.findall("```python\n(.*?) *```", text, re.S))
    return "\n".join(x for x in blocks if "import tensorflow_federated" in x)


def test_the_added_line_moves_a_program_to_the_bridge():
    code = code_of("docs/bridge.md")
    assert code == code_of("README.md")
    result, module = subprocess.check_output(
        [sys.executable, "-c", code + THEN]
    ).split()
    assert result == b"2"
    assert module.startswith(b"tff_xla_bridge.")


def test_a_computation_is_written_to_a_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(code_of("docs/tff.md"), {})
    stored = computation_pb2.Computation.FromString((tmp_path / "next.pb").read_bytes())
    assert stored.HasField("tensorflow")
