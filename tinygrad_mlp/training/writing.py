"""Writing a file so that a failure or a power cut leaves the old one or the new one, whole."""

import os
import secrets
import shutil
from pathlib import Path

File = str | os.PathLike[str]


def replace_file(target: File, data: bytes) -> None:
    """Write beside `target`, then swap the finished file in."""
    path = Path(target).resolve()
    if not path.parent.is_dir():
        raise FileNotFoundError(f"Cannot save {path.name}: the folder {path.parent} does not exist.")
    if path.exists() and not path.is_file():
        error = IsADirectoryError if path.is_dir() else OSError
        raise error(f"Cannot save to {target}, which is a folder, pipe or device. Give the path of a file.")
    draft = path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        with draft.open("xb") as file:
            if path.exists():
                shutil.copymode(path, draft)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    if os.name == "posix":  # the swap is in the folder's own data, and Windows cannot open a folder
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
