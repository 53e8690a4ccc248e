"""Where the installed packages keep NVIDIA's headers and programs."""

from importlib import metadata
from pathlib import Path


def installed_file(distribution: str, ending: str) -> Path:
    """The file of an installed distribution whose path has this ending."""
    for file in metadata.files(distribution) or ():
        if file.as_posix().endswith(ending):
            return Path(file.locate())
    raise FileNotFoundError(f"{distribution} has no file {ending}")
