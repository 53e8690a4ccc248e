"""Makes the checkout's `kernels` folder importable as `fastgrad.kernels`.

A wheel has the folder itself in this place, and leaves this file out.
"""

from pathlib import Path
from typing import TYPE_CHECKING

__path__ = [str(Path(__file__).resolve().parent.parent / "kernels")]

if TYPE_CHECKING:
    from kernels import cpu as cpu  # noqa: TID251
    from kernels import cuda as cuda  # noqa: TID251
    from kernels import drafts as drafts  # noqa: TID251
    from kernels import interface as interface  # noqa: TID251
    from kernels import job_table as job_table  # noqa: TID251
    from kernels import locks as locks  # noqa: TID251
    from kernels import reference as reference  # noqa: TID251
    from kernels import threads as threads  # noqa: TID251
