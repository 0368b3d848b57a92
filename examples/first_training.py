"""A first federated training: from a Flax model to a plot."""

import optax
from flax import nnx
from sklearn import datasets

import tff_xla
from tff_xla import learning

tff_xla.set_sync_local_xla_execution_context()
x, y = datasets.load_digits(return_X_y=True)
data, held_out = (x[:1500] / 16, y[:1500]), (x[1500:] / 16, y[1500:])
clients = learning.population(data, learning.split_dirichlet(y[:1500], 40, alpha=0.3))
test = learning.population(held_out, learning.split_iid(297, 4))


def loss(net: nnx.Module, batch: tuple) -> tuple:
    logits = net(batch[0])
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch[1])
    return losses, {"accuracy": logits.argmax(-1) == batch[1]}


rngs = nnx.Rngs(0)
layers = nnx.Linear(64, 64, rngs=rngs), nnx.relu, nnx.Linear(64, 10, rngs=rngs)
model = learning.from_nnx(nnx.Sequential(*layers), loss, data)
process = learning.fed_avg(model, optax.sgd(0.2), batch_size=16, epochs=2)
evaluation = learning.Evaluation(model)
state, history = learning.train(
    process, clients, rounds=100, cohort_size=10, evaluate=lambda s: evaluation(s, test)
)
history.plot().savefig("history.png")
print(f"Test accuracy: {history[-1]['eval_accuracy']:.1%}")
