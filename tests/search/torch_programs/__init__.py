"""Draws rounds of FedAvg on PyTorch modules. The oracle is a loop in eager PyTorch.

`templates` has the code that is drawn, and `rounds` runs a program in both ways.
"""

import re

import torch
from hypothesis import strategies as st

from tests.search.jax_programs.writing import Choices
from tests.search.programs import Program, settings
from tests.search.torch_programs import templates

_IMPORTS = """\
import torch
import torch.nn.functional as F
from torch import nn
"""
_SOURCE = """\
{imports}
from tests.search.torch_programs import rounds


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        {modules}

    def forward(self, h):
        {lines}
        return h


def loss(net, batch):
    x, y = batch
    h = net(x)
    return {loss}


torch.manual_seed(0)
net = Net()
{tweak}
job = rounds.Job(net, loss, {example}, tokens={tokens}, batch_size={batch_size})
CALLS, TOLERANCE = [({clients},)], {{"float32": 5e-4}}
build, expected = lambda: job.compiled, job.expected
"""
_MOST_ELEMENTS = 600  # Of one example, after any layer.


class _Net(torch.nn.Module):
    """Writes a module, and runs each line as it does so to see whether it fits."""

    def __init__(self, choices, example, tokens):
        super().__init__()
        self._choices, self.made, self.lines = choices, [], []
        dtype = torch.int64 if tokens else torch.float32
        self._values = [torch.ones(rows, *example, dtype=dtype) for rows in (1, 7)]

    def add(self, template):
        shape = self._values[0].shape
        fields = {"c": shape[1], "d": shape[-1], "rank": len(shape) - 2}
        for name in sorted(set(re.findall(r"{(\w+)}", template)) - set(fields)):
            fields[name] = self._choices.pick(templates.FIELDS[name])
        made, scope = [], {"self": self}

        def member(match):
            name = f"self.m{len(self.made) + len(made)}"
            made.append(f"{name} = {match[1]}")
            return name

        line = re.sub("<<(.*?)>>", member, template.format(**fields))
        try:
            exec("\n".join([_IMPORTS, *made]), scope)
            values = [eval(line, scope | {"h": h}) for h in self._values]
        except (AssertionError, IndexError, RuntimeError, ValueError):
            return
        one, several = values
        fits = one.ndim > 1 and several.shape == (7, *one.shape[1:]) and len(one) == 1
        if fits and 0 < one.numel() <= _MOST_ELEMENTS:
            self.made += made
            self.lines.append(f"h = {line}")
            self._values = values

    def layer(self):
        shape = self._values[0].shape
        groups = [templates.WEIGHTED, templates.POINTWISE, templates.MOVES]
        groups += [templates.ACROSS_THE_BATCH, *templates.BY_RANK.get(len(shape), [])]
        self.add(self._choices.pick(self._choices.pick(groups)))

    def finish(self):
        self.add(self._choices.pick(templates.FLATTENINGS))
        self.add("<<nn.Linear({d}, 4)>>(h)")


@st.composite
def programs(draw):
    choices = Choices(draw)
    chosen = draw(settings(feed=st.just("lists"), x64=st.just(False)))
    example, first = choices.pick(templates.STARTS)
    net = _Net(choices, example, tokens := "Embedding" in first)
    net.add(first)
    for _ in range(choices.number(3, 9)):
        choices.part(net.layer)
    net.finish()
    source = _SOURCE.format(
        imports=_IMPORTS,
        modules="\n        ".join(net.made),
        lines="\n        ".join(net.lines),
        loss=choices.pick(templates.LOSSES),
        tweak=choices.pick(templates.TWEAKS),
        example=example,
        tokens=tokens,
        batch_size=(size := choices.pick([3, 4, 2, 5, 1])),
        clients=[size + 1, *choices.several(lambda: choices.number(1, 7), 60, 3)],
    )
    return Program(source, chosen)
