"""Downloads one of TFF's compressed databases, whole or not at all."""

import http.client
import lzma
import os
import pathlib
import shutil
import tempfile
import urllib.request

from tff_xla.data import _databases

SOURCE = "https://storage.googleapis.com/tff-datasets-public"
Directory = str | os.PathLike[str]


def cached(name: str, directory: Directory, source: str) -> pathlib.Path:
    """Returns the path of a database, which it downloads if it is not there."""
    from tqdm import auto

    path = pathlib.Path(directory).expanduser().absolute() / name
    if path.exists():
        return path
    path.parent.mkdir(parents=True, exist_ok=True)
    url = f"{source.rstrip('/')}/{name}.lzma"
    with tempfile.TemporaryDirectory(prefix=f".{name}-", dir=path.parent) as folder:
        draft = pathlib.Path(folder, name)
        try:
            with (
                urllib.request.urlopen(url, timeout=60) as response,
                auto.tqdm.wrapattr(
                    response, "read", getattr(response, "length", None), desc=name
                ) as counted,
                lzma.open(counted) as stream,
                draft.open("wb") as file,
            ):
                shutil.copyfileobj(stream, file, 1 << 20)
            with _databases.opened(draft) as database:
                database.execute("SELECT client_id FROM client_metadata LIMIT 1")
                [verdict] = database.execute("PRAGMA quick_check(1)").fetchone()
            if verdict != "ok":
                raise ValueError(verdict)
        except (
            OSError,
            EOFError,
            ValueError,
            lzma.LZMAError,
            http.client.HTTPException,
        ) as error:
            raise OSError(
                f"The download of {url} failed, and nothing of it was kept: {error}. "
                f"Try again, or decompress a copy of it to {path}."
            ) from error
        draft.replace(path)
    return path
