"""`tff_xla.load`: reads a serialised computation, and refuses a corrupt one."""

import contextlib
import gzip
import io
import os

import federated_language as fl
from federated_language.proto import computation_pb2

from tff_xla._src.compiler import planning as compiler
from tff_xla._src.frontends.registry import UnknownKeyError

_LARGEST = 2**31 - 1  # What protobuf can parse.
# A gzipped file may expand to this many bytes, or else by this factor.
_ALWAYS_EXPANDED, _EXPANSION = 2**27, 100
_CHUNK = 2**20


class _TooLargeError(ValueError):
    """Is reported as it is, since the file need not be corrupt."""


def load(path: str | os.PathLike[str]) -> fl.framework.ConcreteComputation:
    """Reads a computation that TFF serialised, gzipped or not, ready to call.

    In TFF, write `tff.framework.serialize_computation(comp).SerializeToString()` to
    the file. It keeps no Python containers: named structs come back as `OrderedDict`s
    and the others as tuples.

    A computation is a program: load only files that you trust.

    Args:
        path: The file to read.

    Returns:
        The computation, which runs in the current context when it is called.

    Raises:
        ValueError: If the file is cut short, corrupt or too large.

    Examples:
        >>> import pathlib
        >>> @fl.federated_computation(fl.FederatedType(np.int32, fl.CLIENTS))
        ... def total(x):
        ...     return fl.federated_sum(x)
        >>> path = pathlib.Path("total.pb")
        >>> _ = path.write_bytes(total.to_proto().SerializeToString())
        >>> print(tff_xla.load(path)([1, 2, 3]))
        6
    """
    with open(path, "rb") as file:
        try:
            return _parse(_contents(file))
        except _TooLargeError as error:
            raise ValueError(f"{os.fspath(path)} {error}") from None
        except MemoryError:
            raise
        except Exception as error:  # What `fl` makes of a corrupt type can be anything.
            raise ValueError(
                f"{os.fspath(path)} is not a whole, serialised TFF computation: "
                f"{str(error).rstrip('.')}. Write it again in binary mode, from "
                "`tff.framework.serialize_computation(comp).SerializeToString()`."
            ) from error


def _contents(file: io.BufferedReader) -> bytes:
    too_large = "is larger than the 2 GiB that a protobuf can hold."
    if os.fstat(file.fileno()).st_size > _LARGEST:
        raise _TooLargeError(too_large)
    data = _read(file, _LARGEST, too_large)
    if not data.startswith(b"\x1f\x8b"):
        return data
    most = min(max(_ALWAYS_EXPANDED, _EXPANSION * len(data)), _LARGEST)
    too_large = (
        f"expands from {len(data):,} to more than {most:,} bytes. If it is meant to, "
        "decompress it first."
    )
    return _read(gzip.GzipFile(fileobj=io.BytesIO(data)), most, too_large)


def _read(file: io.BufferedIOBase, most: int, complaint: str) -> bytes:
    """Reads in chunks, since neither a pipe nor gzip tells its size beforehand."""
    data = io.BytesIO()
    while chunk := file.read(_CHUNK):
        if data.tell() + len(chunk) > most:
            raise _TooLargeError(complaint)
        data.write(chunk)
    return data.getvalue()


def _parse(data: bytes) -> fl.framework.ConcreteComputation:
    proto = computation_pb2.Computation.FromString(data)
    if proto.WhichOneof("computation") is None or not proto.type.HasField("function"):
        raise ValueError("it holds no function")
    computation = fl.framework.ConcreteComputation.from_proto(proto)
    # Planning finds what is corrupt. What is whole but cannot run is refused at a call.
    with contextlib.suppress(NotImplementedError, UnknownKeyError):
        compiler.make_plan(proto)
    return computation
