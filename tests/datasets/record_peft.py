"""Records the logits that `transformers` gives with an adapter of `examples/gpt2.py`.

Run it from the top of the repository, with the Python of an environment that has PEFT
and PyTorch as its argument.
"""

import pathlib
import subprocess
import sys
import tempfile

import numpy as np

IN_PEFT = """
import sys, numpy, peft, torch
model = peft.AutoPeftModelForCausalLM.from_pretrained(sys.argv[1]).eval()
tokens = numpy.random.default_rng(0).integers(50_000, size=(2, 7))
with torch.no_grad():
    logits = model(torch.tensor(tokens)).logits.numpy()[..., ::500]
numpy.savez("tests/datasets/recorded/peft.npz", tokens=tokens, logits=logits)
"""

if __name__ == "__main__":
    sys.path.insert(0, "examples")
    import gpt2

    network, weights, _ = gpt2.load()
    rng = np.random.default_rng(1)
    adapter = {
        k: np.float32(rng.normal(0, 0.05, x.shape))
        for k, x in network.adapter(weights).items()
    }
    with tempfile.TemporaryDirectory() as folder:
        network.save(adapter, pathlib.Path(folder))
        subprocess.run([sys.argv[1], "-c", IN_PEFT, folder], check=True)
