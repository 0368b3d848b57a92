"""The manual's code."""

import pathlib
import re
import subprocess
import sys
import textwrap

THEN = """
print(tff.tensorflow.computation(lambda x: x + 1)(1))
print(type(tff.framework.get_context_stack().current).__module__)
"""


def test_the_added_line_moves_a_program_to_the_bridge():
    page = (pathlib.Path(__file__).parents[2] / "docs/bridge.md").read_text("utf-8")
    blocks = re.findall("```python\n(.*?) *```", page, re.S)
    code = "\n".join([*map(textwrap.dedent, blocks), THEN])
    result, module = subprocess.check_output([sys.executable, "-c", code]).split()
    assert result == b"2"
    assert module.startswith(b"tff_xla_bridge.")
