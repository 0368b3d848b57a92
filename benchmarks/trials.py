"""A trial: systems take turns on each cohort, each in a process of its own."""

import contextlib
import dataclasses
import json
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from benchmarks.environments import OURS, ROOT
from benchmarks.processes import Child, ChildError
from benchmarks.systems import System
from benchmarks.workloads import Workload

Record = dict[str, Any]  # As in the JSON file.
Entries = dict[str, tuple[System, Workload]]


@dataclasses.dataclass(frozen=True)
class Arena:
    pythons: dict[str, str]  # By environment.
    machine: Record

    @classmethod
    def measure(cls, pythons: dict[str, str]) -> "Arena":
        """This process never starts JAX, which would take the accelerator."""
        command = [pythons[OURS], "-m", "benchmarks.machine"]
        output = subprocess.check_output(command, cwd=ROOT)
        return cls(pythons, json.loads(output.splitlines()[-1]))

    def trial(self, entries: Entries, rounds: int, *, compare: bool = True) -> Record:
        """Runs a first round and `rounds` more, and returns each entry's record."""
        records: Record = {key: {"title": entries[key][0].title} for key in entries}
        weights: dict[str, np.ndarray] = {}
        # Only one process can hold a TPU, so there they run one after another.
        alone = self.machine["platform"] == "tpu"
        for group in [{k: e} for k, e in entries.items()] if alone else [entries]:
            weights |= self._take_turns(group, rounds, records)
        if compare and len(weights) > 1:
            reference = next(iter(weights))
            start = np.concatenate([w.ravel() for w in entries[reference][1].weights()])
            for key, own in weights.items():
                records[key] |= self.agreement(own, weights[reference], start)
        return records

    def agreement(self, got: np.ndarray, want: np.ndarray, start: np.ndarray) -> Record:
        """Compares with how far training moved the weights, so no lost step hides."""
        difference = float(np.linalg.norm(got - want) / np.linalg.norm(want - start))
        # By default accelerators round the factors of a product to TF32 or bfloat16.
        exact = (
            self.machine["platform"] == "cpu" or self.machine["precision"] == "highest"
        )
        if difference < (0.01 if exact else 0.15):
            return {"difference": difference}
        cause = f"Its weights are off by {difference:.1%} of their change."
        return {"status": "disagrees", "cause": cause}

    def _take_turns(
        self, entries: Entries, rounds: int, records: Record
    ) -> dict[str, np.ndarray]:
        children: dict[str, Child] = {}

        @contextlib.contextmanager
        def turn(key: str) -> Iterator[Record]:
            try:
                yield records[key]
            except ChildError as error:
                status, cause = error.args
                records[key] |= {"status": status, "cause": cause}
                print(f"{key}: {status}: {cause}", file=sys.stderr)
                children.pop(key).close()

        try:
            for key, (system, workload) in entries.items():
                with turn(key) as record:
                    child = children[key] = self._start(system)
                    record["setup_seconds"] = child.ask("set_up", system, workload)
                    record["seconds"] = []
            for number in range(rounds + 1):
                # A new order each round, so that none always follows the same one.
                order = np.random.default_rng(number).permutation(list(children))
                for key in order.tolist():
                    with turn(key) as record:
                        record["seconds"].append(children[key].ask("run_round", number))
                        children[key].note_memory()
            weights = {}
            for key, child in list(children.items()):
                with turn(key) as record:
                    record |= child.ask("facts") | {"host_bytes": child.peak_bytes}
                    weights[key] = np.frombuffer(child.ask("weights"), np.float32)
                    record["status"] = "ok"
            return weights
        finally:
            for child in children.values():
                child.close()

    def _start(self, system: System) -> Child:
        variables = {
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # The systems share the GPU.
            "TF_FORCE_GPU_ALLOW_GROWTH": "true",
            "JAX_ENABLE_COMPILATION_CACHE": "false",  # First rounds compile.
            "TFF_XLA_PYTHON": self.pythons[OURS],
        }
        if system.environment == OURS and self.machine["platform"] == "cpu":
            variables["JAX_NUM_CPU_DEVICES"] = str(self.machine["devices"])
        return Child(self.pythons[system.environment], variables | system.variables)
