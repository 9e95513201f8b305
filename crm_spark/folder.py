"""A folder, local or remote, in which a file appears whole or not at all."""

import posixpath
import re
import uuid
from contextlib import suppress
from pathlib import Path
from urllib.request import url2pathname

import pyarrow as pa
from pyarrow.fs import FileSystem, FileType, LocalFileSystem

from crm_spark.credentials import without_credentials
from crm_spark.errors import ConfigError


def local_path(location: str) -> Path | None:
    """None for a remote URI. In a plain path every character stands for itself, ? and # among them."""
    if location.startswith("file:/"):
        return Path(url2pathname(re.sub(r"^file:(//(localhost)?(?=/))?", "", location)))
    return None if re.match(r"[a-zA-Z][\w+.-]+:/", location) else Path(location).expanduser().resolve()


class Folder:
    def __init__(self, location: str) -> None:
        self.local = local_path(location)
        is_uri = self.local is None or location.startswith("file:/")
        self._location = (str(self.local or without_credentials(location)) if is_uri else location).rstrip("/") or "/"
        self._root: str
        try:
            self._files, self._root = (
                (LocalFileSystem(), str(self.local)) if self.local else FileSystem.from_uri(location)
            )
            self._files.create_dir(self._root)
        except (OSError, pa.ArrowException) as error:
            raise ConfigError(f"Cannot use `output` as a folder: {without_credentials(str(error))}") from None

    def write(self, name: str, content: bytes) -> str:
        """Returns the file's path, as the user would give it."""
        path = posixpath.join(self._root, name)
        partial = posixpath.join(posixpath.dirname(path), f".{uuid.uuid4().hex}.partial")
        self._files.create_dir(posixpath.dirname(path))
        with self._files.open_output_stream(partial) as stream:
            stream.write(content)
        self._files.move(partial, path)
        return self.path(name)

    def path(self, name: str) -> str:
        return posixpath.join(self._location, name)

    def read(self, name: str) -> bytes | None:
        path = posixpath.join(self._root, name)
        if self._files.get_file_info(path).type != FileType.File:
            return None
        with self._files.open_input_stream(path) as stream:
            return bytes(stream.read())

    def remove(self, subfolder: str) -> None:
        with suppress(FileNotFoundError):
            self._files.delete_dir(posixpath.join(self._root, subfolder))
