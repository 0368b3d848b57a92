"""The rules against PyTorch on its own samples, with gradients.

Each op and module gets one sample. With `ALL_SAMPLES=1` it gets all of float32, and
some of other dtypes; `ALL_SAMPLES=conv` does so for the names that contain `conv`.
"""

import itertools
import os
import pathlib
import random

import torch
import torch.nn.functional as F

from tests.frontends.torch import compare, samples
from tff_xla._src.frontends.torch import listing, ops

ALL = os.environ.get("ALL_SAMPLES", "")
TOGETHER = 40  # So many cases share an export.


def some(count):
    def choose(numbered):
        return random.Random(0).sample(numbered, min(count, len(numbered)))

    return choose


def others():
    """Yields calls that reach the rules which PyTorch's chosen samples do not."""

    def fixed(x):
        aten = torch.ops.aten
        torch._assert_async(x.isfinite().all(), "Not finite.")
        return [
            *(x.view(torch.int32), x.median(1), F.max_pool3d(x, 2)),
            aten._native_batch_norm_legit.no_stats(x, None, None, True, 0.1, 0.1)[0],
            aten._adaptive_avg_pool2d(x, (3, 2)),
            aten._adaptive_avg_pool3d(x, (1, 3, 2)),
            F.interpolate(x, (3, 7), mode="bicubic", antialias=True),
        ]

    def drawn(x):
        return torch.rand(3), torch.rand_like(x), torch.randperm(3)

    x = torch.randn(2, 3, 4, 5, generator=torch.Generator().manual_seed(0))
    for fn in fixed, drawn:
        yield compare.Case(fn.__name__, fn, [x.clone().requires_grad_()])


def cases():
    def wanted(names):
        return [name for name in names if ALL in ("1", "") or ALL in name]

    yield from others()
    choose = list if ALL else some(1)
    for name in wanted(samples.OPS):
        supported = samples.OPS[name].supported_dtypes("cpu")
        dtypes = torch.float32, torch.int64, torch.complex64
        first = min(dtypes, key=lambda dtype: dtype not in supported)
        yield from samples.of_op(name, first, choose)
        for dtype in (torch.int64, torch.bool, torch.bfloat16) * bool(ALL):
            yield from samples.of_op(name, dtype, some(dtype != first))
    for name in wanted(samples.MODULES):
        for training in (True, False):
            yield from samples.of_module(name, training, choose)


def failures(group, reached, permuted):
    """Halves a group that raises, to find the cases that do."""
    try:
        outcomes, used = compare.run(group, permuted=permuted)
    except Exception as error:
        if len(group) == 1:
            yield group[0], error
            return
        for half in group[: len(group) // 2], group[len(group) // 2 :]:
            yield from failures(half, reached, permuted)
        return
    reached.update(used)
    for case, outcome in zip(group, outcomes, strict=True):
        try:
            case.verify(*outcome)
        except AssertionError as error:
            yield case, error


def test_the_rules_agree_with_pytorch_and_each_is_reached():
    reached, wrong, count = set(), [], 0
    with samples.unseeded():
        remaining = cases()
        for permuted in itertools.cycle([False, True]):
            if not (group := list(itertools.islice(remaining, TOGETHER))):
                break
            count += len(group)
            for case, error in failures(group, reached, permuted):
                wrong.append(f"{case.name}: {' '.join(repr(error).split()):.400}")
    print(f"{count} samples, {len(wrong)} failed.")
    used = set(map(ops.find, reached))
    unreached = [name for name, rule in ops.RULES.items() if rule not in used]
    assert not wrong, "\n".join(wrong)
    assert not unreached or ALL not in ("1", "")


def test_the_manual_lists_the_rules():
    text = (pathlib.Path(__file__).parents[3] / "docs/pytorch-ops.md").read_text()
    assert text == listing.updated(text), "Run `make ops-table`."
