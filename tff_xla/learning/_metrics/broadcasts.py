"""Refuses a loss that pairs all examples because `[n]` met `[n, 1]` by accident."""

from tff_xla.learning._metrics.graphs import Graph, Node, Value


def check(graph: Graph) -> None:
    """Raises if broadcasting gave a value two axes of examples, unasked.

    Joining it to a product of all pairs asks for them, as in the squared distances
    `(a**2).sum(1, keepdims=True) + (b**2).sum(1) - 2 * a @ b.T`.
    """
    products: set[Value] = set()
    unasked: dict[Value, str] = {}  # With the message.
    for node in graph.nodes:
        for inner in node.inner:
            check(inner)
        error = next((unasked[x] for x in node.inputs if x in unasked), "")
        if not (pairs := [x for x in node.outputs if len(x.example_axes) > 1]):
            if error:
                raise ValueError(error)
        elif not products.isdisjoint(node.inputs) or (
            node.name == "dot_general" and not error
        ):
            products.update(pairs)
        elif error := error or _accident(node):
            unasked.update(dict.fromkeys(pairs, error))
    for value in filter(unasked.__contains__, graph.outputs):
        raise ValueError(unasked[value])


def _accident(node: Node) -> str:
    """Returns the message for a node that pairs `[n]` with `[n, 1]`, or nothing."""
    operands = [_unstretched(x, node) for x in node.inputs if x.example_axes]
    promoted = [x for x, implicit in operands if implicit]
    columns = [x for x, implicit in operands if not implicit]
    if not promoted or not columns or any(_asks(x, promoted) for x in columns):
        return ""
    return (
        f"The loss broadcasts the shape {_shape(promoted[0])} against "
        f"{_shape(columns[0])} in `{node.name}`, where n is the number of examples. "
        "That compares each example with all the others. Give the predictions and the "
        "labels one shape, as with `x[:, 0]`. If you do want all pairs, write the axes "
        "out: `a[:, None] - b[None, :]`."
    )


def _unstretched(value: Value, user: Node) -> tuple[Value, bool]:
    """Returns an operand as it was passed, and whether it got leading axes since."""
    implicit = False
    while (node := value.node) and (
        node.name == "convert_element_type"
        or (
            node.name == "broadcast_in_dim"
            and (len(value.example_axes) > 1 or _one_call(node, user))
        )
    ):
        if node.name == "broadcast_in_dim":
            axes = node.params["broadcast_dimensions"]
            if axes and axes[-1] != len(value.shape) - 1:
                break  # Axes at the end come from `vmap` or `meshgrid`.
            implicit |= len(axes) < len(value.shape)
        value = node.inputs[0]
    return value, implicit


def _asks(column: Value, promoted: list[Value]) -> bool:
    """Tells whether the column was made for pairs, as by `a[:, None]`."""
    if len(column.example_axes) > 1:
        return True
    if (node := column.node) is None:
        return False
    if node.name == "reshape":
        return node.inputs[0] in promoted
    if node.name != "broadcast_in_dim":
        return False
    before = node.inputs[0].node  # `keepdims=True` reduces and broadcasts in one call.
    return not (
        before and before.name.startswith(("reduce", "arg")) and _one_call(node, before)
    )


def _one_call(a: Node, b: Node) -> bool:
    """The equations of one call of a `jax.numpy` function share their traceback."""
    return a.eqns[0].source_info.traceback is b.eqns[0].source_info.traceback


def _shape(value: Value) -> str:
    sizes = ("n" if i in value.example_axes else n for i, n in enumerate(value.shape))
    return f"[{', '.join(map(str, sizes))}]"
