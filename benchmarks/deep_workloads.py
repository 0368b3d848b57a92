"""A ResNet-18 and a MobileNet on small images, which the rewrites must not slow."""

import itertools

from benchmarks.workloads import Shape, Workload

_CLASSES = 100
# One ReLU that rounding opens or closes moves a gradient by 1%, and the next by 5%.
DEEP_TOLERANCE = 0.1


def _workload(name: str, kernels: list[Shape]) -> Workload:
    shapes = (*kernels, (kernels[-1][-1], _CLASSES))
    return Workload(
        name, (24, 24, 3), _CLASSES, shapes, 16, 2, 10, 16, tolerance=DEEP_TOLERANCE
    )


def _resnet() -> list[Shape]:
    kernels: list[Shape] = [(7, 7, 3, 64)]
    for old, new in itertools.pairwise([64, 64, 64, 128, 128, 256, 256, 512, 512]):
        shortcut = [(1, 1, old, new)] if old != new else []
        kernels += [(3, 3, old, new), (3, 3, new, new), *shortcut]
    return kernels


def _mobilenet() -> list[Shape]:
    kernels: list[Shape] = [(3, 3, 3, 32)]
    for old, new in itertools.pairwise([32, 64, 128, 128, 256, 256]):
        kernels += [(3, 3, 1, old), (1, 1, old, new)]
    return kernels


DEEP = [_workload("resnet18", _resnet()), _workload("mobilenet", _mobilenet())]
