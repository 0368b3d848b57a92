"""Compares FedAvg with FedPer and Ditto, by the mean of the clients' own accuracies.

FedPer is from Arivazhagan et al., "Federated Learning with Personalization Layers",
2019.
"""

import optax
from matplotlib import pyplot

import digits
import ditto
import tff_xla
from tff_xla import learning


def compare() -> dict[str, float]:
    (train, test), model = digits.clients(), digits.model()
    sgd, shared = optax.sgd(0.3), learning.Evaluation(model)
    own = learning.Evaluation(model, personalize=ditto.own_weights)
    runs = {
        "FedAvg": (learning.fed_avg(model, sgd, batch_size=16), shared),
        "FedPer": (
            learning.fed_avg(model, sgd, batch_size=16, local=lambda p: "head" in p),
            shared,
        ),
        "Ditto": (ditto.ditto(model), own),
    }
    last = {}
    for name, (process, evaluation) in runs.items():

        def measure(
            state: learning.State, by: learning.Evaluation = evaluation
        ) -> dict:
            return {"accuracy": by.per_client(state, test)["accuracy"].mean()}

        _, history = learning.train(
            process,
            train,
            rounds=30,
            cohort_size=10,
            evaluate=measure,
            evaluate_every=2,
        )
        accuracy = history.to_pandas()["eval_accuracy"].dropna()
        accuracy.plot(
            label=name, legend=True, grid=True, ylabel="mean accuracy of a client"
        )
        last[name] = accuracy.iloc[-1]
    pyplot.savefig("personalisation.png", bbox_inches="tight")
    return last


if __name__ == "__main__":
    tff_xla.set_sync_local_xla_execution_context()
    for name, accuracy in compare().items():
        print(f"{name}: {accuracy:.1%}")
