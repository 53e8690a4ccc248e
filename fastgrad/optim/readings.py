"""What an optimizer's steps have found out about their gradients."""

import dataclasses
from typing import Any

from fastgrad.backend.device.arrays import to_host


@dataclasses.dataclass
class Readings:
    """Each is a number, or an array on a device, which is only waited for when it is read."""

    norm: Any = None
    skipped: Any = 0

    def count(self, is_taken: Any) -> None:
        """Count a step that is skipped unless `is_taken`."""
        self.skipped = self.skipped + (not is_taken if isinstance(is_taken, bool) else ~is_taken)

    def __reduce__(self) -> tuple[Any, ...]:
        return Readings, (_on_host(self.norm), _on_host(self.skipped))


class HasReadings:
    """Shows an optimizer's `Readings` to its user."""

    _readings: Readings

    @property
    def grad_norm(self) -> float | None:
        """The norm of all the last step's gradients, before clipping and decay.

        It is None unless that step computed it, to clip them or to check that they are finite.
        """
        return _on_host(self._readings.norm)

    @property
    def skipped_steps(self) -> int:
        """How many steps this object has skipped under `skip_nonfinite`."""
        return _on_host(self._readings.skipped)


def _on_host(value: Any) -> Any:
    return None if value is None else to_host(value).item()
