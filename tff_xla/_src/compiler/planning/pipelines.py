"""Gives each pass over a shuffled or random dataset its own elements, as native does.

Between steps, a sequence has fixed elements. So a TensorFlow graph that goes over such
a dataset more than once is joined with the graphs that made it, and gets the pipeline.
"""

from collections.abc import Collection, Sequence

import federated_language as fl

from tff_xla._src.compiler.planning import plan as plans
from tff_xla._src.compiler.planning.plan import Call, Step, Var
from tff_xla._src.frontends.local_computation import LocalComputation
from tff_xla._src.values.sequences import FlatValue


def joined(steps: Sequence[Step], outputs: Collection[Var]) -> tuple[Step, ...]:
    """Returns the steps that `outputs` need, each with the pipelines it rereads."""
    redrawn: dict[Var, Call] = {}  # With the step that makes each.
    result: list[Step] = []
    for step in plans.needed_for(steps, outputs):
        if isinstance(step, Call):
            use = step.local_comp.datasets
            takes = any(var in redrawn for var in step.inputs)
            if takes or use.redraws:
                made = (v for v in step.outputs if isinstance(v.type, fl.SequenceType))
                redrawn |= dict.fromkeys(made, step)
            if takes and use.rereads:
                result.append(_with_makers(step, redrawn))
                continue
        result.append(step)
    return plans.needed_for(result, outputs)


def _with_makers(reader: Call, redrawn: dict[Var, Call]) -> Call:
    needed, makers = set(reader.inputs), list[Call]()
    for var, step in reversed(redrawn.items()):
        if var in needed and step not in makers:
            needed.update(step.inputs)
            makers.insert(0, step)
    functions = []
    for step in makers:
        if step.local_comp.datasets.as_pipelines is None:
            raise NotImplementedError(
                f"{reader.name} goes over a shuffled or random dataset more than once, "
                f"but after {step.name} each pass would have the same elements. "
                "Shuffle the dataset in the computation that reads it."
            )
        functions.append(step.local_comp.datasets.as_pipelines)
    read = (var for step in (*makers, reader) for var in step.inputs)
    inputs = tuple(dict.fromkeys(var for var in read if var not in redrawn))

    def function(values: Sequence[FlatValue]) -> Sequence[FlatValue]:
        env = dict(zip(inputs, values, strict=True))
        for step, make in zip(makers, functions, strict=True):
            made = zip(step.outputs, make([env[v] for v in step.inputs]), strict=True)
            env |= {var: x for var, x in made if var in redrawn}
        return reader.local_comp.function([env[var] for var in reader.inputs])

    parameter = fl.StructType([var.type for var in inputs])
    local_comp = LocalComputation(
        reader.name,
        fl.FunctionType(parameter, reader.local_comp.signature.result),
        function,
        reader.local_comp.unsupported.union(
            *(s.local_comp.unsupported for s in makers)
        ),
    )
    return Call(local_comp, inputs, reader.outputs, reader.per_client)
