"""Makes the checkout's `kernels` folder importable as `fastgrad.kernels`.

A wheel has the folder itself in this place.
"""

from pathlib import Path

__path__ = [str(Path(__file__).resolve().parents[2] / "kernels")]
