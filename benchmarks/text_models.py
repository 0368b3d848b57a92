"""The character LSTM and the transformer, in Flax."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import traverse_util

from benchmarks.workloads import HEADS, TextWorkload


class Lstm(nn.Module):
    characters: int
    embedding: int
    hidden: int

    @nn.compact
    def __call__(self, text: jax.Array) -> jax.Array:
        x = nn.Embed(self.characters, self.embedding, name="embed")(text)
        x = nn.RNN(nn.OptimizedLSTMCell(self.hidden, name="cell"))(x)
        return nn.Dense(self.characters, name="head")(x)


class Block(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        batch, length, width = x.shape
        qkv = nn.Dense(3 * width, name="qkv")(nn.LayerNorm(name="norm1")(x))
        heads = jnp.split(qkv.reshape(batch, length, 3 * HEADS, -1), 3, axis=2)
        mixed = nn.dot_product_attention(*heads, mask=nn.make_causal_mask(x[..., 0]))
        x += nn.Dense(width, name="out")(mixed.reshape(x.shape))
        wide = nn.Dense(4 * width, name="up")(nn.LayerNorm(name="norm2")(x))
        return x + nn.Dense(width, name="down")(nn.gelu(wide))


class Transformer(nn.Module):
    characters: int
    width: int
    blocks: int

    @nn.compact
    def __call__(self, text: jax.Array) -> jax.Array:
        length = text.shape[1]
        x = nn.Embed(self.characters, self.width, name="embed")(text)
        x += nn.Embed(length, self.width, name="position")(jnp.arange(length))
        for i in range(self.blocks):
            x = Block(name=f"block{i}")(x)
        return nn.Dense(self.characters, name="head")(x)


def logits(workload: TextWorkload, weights: list[jax.Array], x: jax.Array) -> jax.Array:
    named = dict(zip(workload.weight_names, weights, strict=True))
    params = traverse_util.unflatten_dict(named, sep="/")
    sizes = params["embed"]["embedding"].shape
    if "cell" in params:
        model: nn.Module = Lstm(*sizes, hidden=len(params["head"]["kernel"]))
    else:
        model = Transformer(*sizes, blocks=sum("block" in name for name in params))
    return model.apply({"params": params}, x)
