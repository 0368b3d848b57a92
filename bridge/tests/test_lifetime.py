"""Starting, interrupting, losing and sharing the worker."""

import _thread
import asyncio
import gc
import inspect
import os
import signal
import subprocess
import sys
import threading
from concurrent import futures

import numpy as np
import psutil
import pytest
import tensorflow as tf
import tensorflow_federated as tff
from comparing import at_clients, run

import tff_xla_bridge
from tff_xla_bridge._src import interpreter


@tff.tensorflow.computation(np.int32)
def spin(n):
    """Returns 0 for 0, and does not end for an odd number."""
    return tf.while_loop(lambda i: tf.not_equal(i, 0), lambda i: [i * 3], [n])[0]


@tff.federated_computation(at_clients(np.int32))
def total(x):
    return tff.federated_sum(x)


def workers(parent=None):
    children = psutil.Process(parent).children()
    return {
        c
        for c in children
        if c.status() != "zombie" and "tff_xla._src.worker" in c.cmdline()
    }


def fresh(create=tff_xla_bridge.create_sync_local_cpp_execution_context):
    before = workers()
    context = create()
    [worker] = workers() - before
    return context, worker


def script(tmp_path, body):
    path = tmp_path / "python of 'mine'"
    path.write_text(f"#!{sys.executable}\nimport os, sys\n{body}\n")
    path.chmod(0o755)
    return path


@pytest.mark.parametrize("name", [n for n in tff_xla_bridge.__all__ if "context" in n])
def test_natives_parameters(name):
    def positional(module):
        parameters = inspect.signature(getattr(module, name)).parameters.values()
        return [(p.name, p.default) for p in parameters if p.kind != p.KEYWORD_ONLY]

    assert positional(tff_xla_bridge) == positional(tff.backends.native)


def test_the_order_in_which_a_python_is_found(monkeypatch, tmp_path):
    installed = script(tmp_path, "")
    monkeypatch.setattr(interpreter, "HOME", tmp_path)
    monkeypatch.setattr(interpreter, "INSTALLED", installed)
    monkeypatch.setenv("TFF_XLA_PYTHON", sys.executable)
    assert interpreter.find(installed) == str(installed)
    assert interpreter.find(None) == sys.executable
    monkeypatch.delenv("TFF_XLA_PYTHON")
    assert interpreter.find(None) == str(installed)
    monkeypatch.setattr(interpreter, "HOME", tmp_path / "missing")
    with pytest.raises(RuntimeError, match=r"(?s)no Python yet.*bridge/install\.py"):
        tff_xla_bridge.set_sync_local_cpp_execution_context()
    with pytest.raises(FileNotFoundError, match=r"install\.py"):
        tff_xla_bridge.set_sync_local_cpp_execution_context(python="/no/such/python")


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("import tff_xla_is_missing", r"(?s)status 1.*No module named.*install\.py"),
        (r"os.write(int(sys.argv[-1]), b'tff_xla worker, protocol 0\n')", "same clone"),
    ],
)
def test_a_wrong_python(tmp_path, body, message):
    python = script(tmp_path, body)
    context = tff_xla_bridge.create_sync_local_cpp_execution_context(python=python)
    with pytest.raises(RuntimeError, match=message):
        run(context, total, [1])


def test_the_worker_dies_and_is_replaced_and_ends_with_its_context():
    context, worker = fresh()
    assert run(context, spin, 0) == 0
    assert not worker.net_connections("all")
    others = workers() - {worker}
    threading.Timer(0.5, worker.kill).start()
    with pytest.raises(RuntimeError, match="killed by signal 9"):
        run(context, spin, 1)
    assert run(context, spin, 0) == 0
    [replacement] = workers() - others
    del context
    gc.collect()
    assert not replacement.is_running()


def test_ctrl_c_while_the_worker_is_busy(bridge):
    run(bridge, spin, 0)
    threading.Timer(0.5, os.kill, [os.getpid(), signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        run(bridge, spin, 1)
    assert run(bridge, total, [1, 2]) == 3


def test_ctrl_c_while_data_is_read(bridge):
    released = threading.Event()

    def stuck():
        _thread.interrupt_main()
        yield released.wait()

    dataset = tf.data.Dataset.from_generator(
        stuck, output_signature=tf.TensorSpec([], tf.bool)
    )
    every = tff.tensorflow.computation(
        lambda flags: flags.reduce(True, tf.logical_and), tff.SequenceType(np.bool_)
    )
    with pytest.raises(KeyboardInterrupt):
        run(bridge, every, dataset)
    assert run(bridge, total, [1, 2]) == 3
    released.set()


PARENT = """
import tensorflow as tf, tensorflow_federated as tff, tff_xla_bridge
tff_xla_bridge.set_sync_local_cpp_execution_context()
spin = tff.tensorflow.computation(
    lambda n: tf.while_loop(lambda i: tf.not_equal(i, 0), lambda i: [i * 3], [n])[0]
)
print(spin(0), flush=True)
spin(1)
"""


def test_a_busy_worker_ends_with_a_killed_parent():
    with subprocess.Popen(
        [sys.executable, "-c", PARENT], stdout=subprocess.PIPE
    ) as parent:
        try:
            assert parent.stdout.readline() == b"0\n"
            [worker] = psutil.Process(parent.pid).children(recursive=True)
            while not worker.cpu_percent(0.2):
                pass
        finally:
            parent.kill()
        # The worker shares this output, so it ends only when both have.
        assert parent.communicate(timeout=60)[0] == b""


def test_threads(bridge):
    with futures.ThreadPoolExecutor(4) as pool:
        sums = pool.map(lambda n: run(bridge, total, [n, n, 1]), range(20))
    assert list(sums) == [2 * n + 1 for n in range(20)]


def test_in_a_running_event_loop(bridge):
    async def cell():
        return run(bridge, total, [1, 2])

    assert asyncio.run(cell()) == 3


@pytest.fixture(scope="module")
def asynchronous():
    return tff_xla_bridge.create_async_local_cpp_execution_context(strict=True)


def test_awaiting_and_cancelling(asynchronous):
    async def main():
        assert await asyncio.gather(total([1, 2]), total([3]), spin(0)) == [3, 3, 0]
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(spin(1), 0.5)
        assert await total([4]) == 4

    run(asynchronous, lambda: asyncio.run(main()))


def test_in_the_mergeable_context(asynchronous):
    other = tff_xla_bridge.create_async_local_cpp_execution_context(strict=True)
    context = tff.backends.native.create_mergeable_comp_execution_context(
        [asynchronous, other], num_subrounds=3
    )
    count = tff.tensorflow.computation(
        lambda numbers: numbers.reduce(0.0, lambda s, _: s + 1),
        tff.SequenceType(np.int64),
    )
    mean = tff.federated_computation(
        lambda data: tff.federated_mean(tff.federated_map(count, data)),
        at_clients(tff.SequenceType(np.int64)),
    )
    assert run(context, mean, [tf.data.Dataset.range(n) for n in range(5)]) == 2


def test_in_a_federated_program(asynchronous):
    @tff.federated_computation(
        tff.FederatedType(np.int32, tff.SERVER), at_clients(np.int32)
    )
    def step(state, x):
        return tff.federated_sum(x), state

    async def main():
        state, _ = step(0, [1, 2])
        _, previous = step(state, [5])
        return await tff.program.materialize_value(previous)

    context = tff.program.NativeFederatedContext(asynchronous)
    assert run(context, lambda: asyncio.run(main())) == 3
