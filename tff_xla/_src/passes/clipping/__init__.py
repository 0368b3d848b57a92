"""Clips each example's gradient without storing one for each example, as DP-SGD needs.

Under `vmap(grad(loss))`, the gradient of a layer's weights is a product of two factors,
the layer's inputs and its cotangents. Its norm and a weighted sum over the examples
both follow from these (Goodfellow, "Efficient Per-Example Gradient Computations", 2015;
Li et al., "Large Language Models Can Be Strong Differentially Private Learners", 2022).

`products` finds the factors, `uses` proves that nothing else is asked of their product,
`factors` has the arithmetic, and `rewriting` puts it into the graph.
"""
