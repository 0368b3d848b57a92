"""How a part of a program says that it failed, or cannot be compiled."""


class NotCompilableError(Exception):
    """XLA cannot express this part, but the stepwise interpreter can run it.

    The message is the cause, phrased to follow "... is not compiled: ".
    """


class CheckError(ValueError):
    """A check inside the program failed: an assert, or a secure sum's bound."""

    def on_client(self, client: int) -> "CheckError":
        return CheckError(f"On client {client}: {self}")


class ChangedError(ValueError):
    """A function must be traced again, and no longer means what it did."""


class DisagreementError(AssertionError):
    """`verify` found that compiled code and eager code give different numbers."""


class FallbackWarning(UserWarning):
    """A part of a computation runs stepwise. The answer is the same, but slower.

    The message says which part XLA cannot compile, and why. To make sure that all of a
    computation is compiled, turn the warning into an error.

    Examples:
        >>> import warnings
        >>> rows = fl.SequenceType(fl.TensorType(np.float32, [None]))
        >>> @tff_xla.computation(rows)
        ... def joined(batches):  # The loop's state grows, which XLA does not allow.
        ...     return batches.reduce(jnp.zeros(0), jnp.append)
        >>> with warnings.catch_warnings():
        ...     warnings.simplefilter("error", tff_xla.FallbackWarning)
        ...     try:
        ...         joined([[1.0, 2.0], [3.0]])
        ...     except tff_xla.FallbackWarning as warning:
        ...         print(warning)
        `joined` is not compiled: the state of a loop over a sequence changes ...
    """


class FailedElsewhereError(Exception):
    """Another process could not run a local computation, so it is to run here."""
