"""A folder, local or remote, in which a file appears whole or not at all."""

import posixpath
import uuid
from contextlib import suppress
from functools import cached_property
from typing import Any

from pyarrow.fs import FileSystem, FileType

from crm_spark.credentials import without_credentials
from crm_spark.errors import ConfigError
from crm_spark.locations import Uri, local_path, opened, reason_of

# They have no folders to make, and show an object only once all of it has arrived.
OBJECT_STORES = ("s3", "gcs")


class Folder:
    def __init__(self, location: str, role: str = "`output`") -> None:
        self.local, uri = local_path(location), Uri.parse(location)
        self._given = str(self.local or location)
        if uri is not None:
            location = str(self.local or without_credentials(uri.root) + uri.path)
        self._location = location.rstrip("/") or "/"
        try:
            self.prove_writable()
        except OSError as error:
            raise ConfigError(
                f"Cannot use {role} as a folder: {reason_of(error)}. Check {self._location}, and that this job may "
                "write there."
            ) from None

    def __getstate__(self) -> dict[str, Any]:
        """An executor connects for itself, with its own host's settings and credentials."""
        return {name: value for name, value in vars(self).items() if name != "_opened"}

    @cached_property
    def _opened(self) -> tuple[FileSystem, str]:
        return opened(self._given)

    def _place(self, name: str) -> tuple[FileSystem, str]:
        return self._opened[0], posixpath.join(self._opened[1], name)

    def prove_writable(self) -> None:
        self.write(name := f".{uuid.uuid4().hex}.probe", b"")
        with suppress(OSError):  # a job that may only add files can still do its work
            self.remove_file(name)

    def write(self, name: str, content: bytes) -> str:
        """Returns the file's path, as the user would give it."""
        files, path = self._place(name)
        partial = path
        if files.type_name not in OBJECT_STORES:
            partial = posixpath.join(posixpath.dirname(path), f".{uuid.uuid4().hex}.partial")
            files.create_dir(posixpath.dirname(path))
        with files.open_output_stream(partial, compression=None) as stream:
            stream.write(content)
        if partial != path:
            files.move(partial, path)
        return self.path(name)

    def path(self, name: str) -> str:
        return posixpath.join(self._location, name)

    def read(self, name: str) -> bytes | None:
        files, path = self._place(name)
        if files.get_file_info(path).type != FileType.File:
            return None
        with files.open_input_stream(path, compression=None) as stream:
            return bytes(stream.read())

    def remove_file(self, name: str) -> None:
        files, path = self._place(name)
        files.delete_file(path)

    def remove(self, subfolder: str) -> None:
        files, path = self._place(subfolder)
        with suppress(FileNotFoundError):
            files.delete_dir(path)
