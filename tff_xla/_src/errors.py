"""How a part of a program says that it failed, or cannot be compiled."""


class NotCompilableError(Exception):
    """XLA cannot express this part, but the stepwise interpreter can run it.

    The message is the cause, phrased to follow "... is not compiled: ".
    """


class CheckError(ValueError):
    """A check inside the program failed: an assert, or a secure sum's bound."""

    def on_client(self, client: int) -> "CheckError":
        return CheckError(f"On client {client}: {self}")


class DisagreementError(AssertionError):
    """`verify` found that compiled code and eager code give different numbers."""


class FallbackWarning(UserWarning):
    """A part of a computation runs stepwise. The answer is the same, but slower."""
