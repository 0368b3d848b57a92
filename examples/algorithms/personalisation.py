"""Compares FedAvg with FedPer and Ditto, by the mean of the clients' own accuracies.

FedPer is from Arivazhagan et al., "Federated Learning with Personalization Layers",
2019.
"""

import optax
import pandas as pd

import digits
import ditto
import tff_xla
from tff_xla import learning


def compare() -> pd.DataFrame:
    """Returns ten runs of each algorithm, since one run's accuracy jumps about."""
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
    frames = []
    for name, (process, evaluation) in runs.items():

        def measure(
            state: learning.State, by: learning.Evaluation = evaluation
        ) -> dict:
            return {"accuracy": by.per_client(state, test)["accuracy"].mean()}

        options = {"rounds": 30, "cohort_size": 10, "evaluate_every": 2}
        frame = learning.sweep(
            process, train, {}, seeds=range(10), evaluate=measure, **options
        )
        frame.insert(0, "algorithm", name)
        frames.append(frame)
    return pd.concat(frames)


if __name__ == "__main__":
    tff_xla.set_sync_local_xla_execution_context()
    frame = compare()
    figure = learning.plot_sweep(frame, "eval_accuracy")
    figure.axes[0].set(ylim=(0.7, 1), ylabel="mean accuracy of a client")
    figure.savefig("personalisation.png")
    last = frame[frame["round"] == frame["round"].max()]
    for name, accuracy in last.groupby("algorithm", sort=False)["eval_accuracy"]:
        print(f"{name}: {accuracy.mean():.1%} ± {100 * accuracy.std():.1f} points")
