"""GPT-2 in plain JAX, on the weights that Hugging Face has, with adapters for PEFT."""

import dataclasses
import json
import pathlib
from collections.abc import Callable

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import tokenizers
from safetensors import numpy as safetensors

Arrays = dict[str, jax.Array]
Encode = Callable[[str], list[int]]  # From a text to its tokens.


@dataclasses.dataclass(frozen=True)
class GPT2:
    """The settings of a pretrained model, and of a LoRA adapter on its attention."""

    name: str
    layers: int
    heads: int
    epsilon: float
    rank: int = 8
    alpha: int = 16

    def adapter(self, weights: Arrays) -> Arrays:
        """Returns an adapter that changes nothing, in PEFT's names and shapes."""
        rng, adapter = np.random.default_rng(0), {}
        for i in range(self.layers):
            width, out = weights[f"h.{i}.attn.c_attn.weight"].shape
            name = f"h.{i}.attn.c_attn.lora"
            adapter[f"{name}_A.weight"] = (
                rng.uniform(-1, 1, (self.rank, width)) / width**0.5
            )
            adapter[f"{name}_B.weight"] = np.zeros((out, self.rank))
        return jax.tree.map(jnp.asarray, adapter)

    def logits(self, weights: Arrays, adapter: Arrays, tokens: jax.Array) -> jax.Array:
        """Scores the next token at each place. Padding must come last."""

        def norm(x: jax.Array, name: str) -> jax.Array:
            x = (x - x.mean(-1, keepdims=True)) * jax.lax.rsqrt(
                x.var(-1, keepdims=True) + self.epsilon
            )
            return x * weights[f"{name}.weight"] + weights[f"{name}.bias"]

        def dense(x: jax.Array, name: str) -> jax.Array:
            y = x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]
            if f"{name}.lora_A.weight" not in adapter:
                return y
            down, up = (adapter[f"{name}.lora_{part}.weight"] for part in "AB")
            return y + self.alpha / self.rank * (x @ down.T @ up.T)

        x = weights["wte.weight"][tokens] + weights["wpe.weight"][: tokens.shape[1]]
        for block in (f"h.{i}" for i in range(self.layers)):
            projected = dense(norm(x, f"{block}.ln_1"), f"{block}.attn.c_attn")
            q, k, v = (
                part.reshape(*tokens.shape, self.heads, -1)
                for part in jnp.split(projected, 3, -1)
            )
            attended = jax.nn.dot_product_attention(q, k, v, is_causal=True)
            x += dense(attended.reshape(x.shape), f"{block}.attn.c_proj")
            hidden = jax.nn.gelu(dense(norm(x, f"{block}.ln_2"), f"{block}.mlp.c_fc"))
            x += dense(hidden, f"{block}.mlp.c_proj")
        return norm(x, "ln_f") @ weights["wte.weight"].T

    def save(self, adapter: Arrays, folder: pathlib.Path) -> None:
        """Writes what `peft.PeftModel.from_pretrained` reads."""
        folder.mkdir(parents=True, exist_ok=True)
        arrays = {
            f"base_model.model.transformer.{name}": np.ascontiguousarray(x)
            for name, x in adapter.items()
        }
        safetensors.save_file(
            arrays, folder / "adapter_model.safetensors", {"format": "pt"}
        )
        config = {
            "base_model_name_or_path": self.name,
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "target_modules": ["c_attn"],
            "fan_in_fan_out": True,
            "r": self.rank,
            "lora_alpha": self.alpha,
        }
        (folder / "adapter_config.json").write_text(json.dumps(config, indent=2))


def load(name: str = "distilbert/distilgpt2") -> tuple[GPT2, Arrays, Encode]:
    """Reads a model of GPT-2's family from a folder, or from Hugging Face."""

    def file(base: str) -> str:
        if pathlib.Path(name).is_dir():
            return str(pathlib.Path(name, base))
        return huggingface_hub.hf_hub_download(name, base)

    config = json.loads(pathlib.Path(file("config.json")).read_bytes())
    if (config["model_type"], config.get("activation_function")) != (
        "gpt2",
        "gelu_new",
    ):
        raise ValueError(f"{name} is a {config['model_type']}, and not a plain GPT-2.")
    weights = {
        key.removeprefix("transformer."): jnp.asarray(x, np.float32)
        for key, x in safetensors.load_file(file("model.safetensors")).items()
        if not key.endswith((".attn.bias", ".attn.masked_bias"))  # The causal mask.
    }
    model = GPT2(
        name, config["n_layer"], config["n_head"], config["layer_norm_epsilon"]
    )
    tokenizer = tokenizers.Tokenizer.from_file(file("tokenizer.json"))
    if hasattr(tokenizer, "compile"):  # From tokenizers 1.0 on. Colab has an older one.
        tokenizer = tokenizer.compile()
    return model, weights, lambda text: list(tokenizer.encode(text).ids)
