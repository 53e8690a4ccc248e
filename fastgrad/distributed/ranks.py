"""How ranks exchange things, and how one rank's error or exit keeps the others from waiting.

Every call that involves other ranks begins with a meeting. Each rank does its own part, and then
all learn whether every rank is still there, succeeded, and is in the same call with the same
settings. Only then do arrays move.
"""

import atexit
import contextlib
import functools
import pickle
import sys
from collections.abc import Iterator
from typing import Any, NoReturn

import numpy as np

from fastgrad.backend import Array
from fastgrad.backend.device.arrays import to_host, to_library
from fastgrad.backend.device.choice import library_of

_PIECE = 1 << 27  # Elements in one message. Older MPI libraries count in 32 bits.


class Meeting:
    """The small values that ranks exchange at the start of a call.

    Inside `Ranks.together`, a rank calls `agree` and `offer`. After it, `offers[r]` is rank r's.
    """

    def __init__(self, call: str) -> None:
        self.terms: dict[str, Any] = {"call": call}
        self.offers: list[Any] = [None]

    def agree(self, **terms: Any) -> None:
        """Require these to be equal on all ranks."""
        self.terms.update(terms)

    def offer(self, value: Any) -> None:
        """Show this to all ranks."""
        self.offers = [value]


class Ranks:
    """The processes that work together. This base is one process on its own, with no MPI."""

    rank, size = 0, 1

    @contextlib.contextmanager
    def together(self, call: str) -> Iterator[Meeting]:
        """Do this rank's part of a call. If that raises on any rank, it raises on all."""
        meeting = Meeting(call)
        try:
            yield meeting
            if self.size > 1:  # Failing to pickle in mid-exchange would leave the others waiting.
                pickle.dumps(meeting, 5, buffer_callback=lambda _: None)  # It copies no array.
        except Exception as error:
            self._meet(Meeting(call), f"{type(error).__name__}: {error}")
            raise
        self._meet(meeting, None)

    def _meet(self, meeting: Meeting, error: str | None) -> None:
        pass

    def add(self, arrays: list[Array]) -> list[Array]:
        """Return the sums over the ranks of float32 and float64 arrays."""
        return arrays


class _MpiRanks(Ranks):
    def __init__(self, comm: Any) -> None:
        from mpi4py.util import pkl5  # It sends arrays without copying, and of any size.

        self._comm = pkl5.Intracomm(comm.Dup())  # Our messages cannot cross with the user's.
        self.rank, self.size = comm.rank, comm.size
        self._present = np.ones(self.size, np.uint8)
        _joined.append(self)

    def __deepcopy__(self, _: object) -> "_MpiRanks":
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError("An MPI communicator cannot be pickled; save the state_dict() instead.")

    def announce(self, staying: bool) -> Any:
        """Tell all ranks whether this one stays, unless one has left. Return the MPI request."""
        if not self._present.all():
            return _mpi().REQUEST_NULL
        self._present[self.rank] = staying
        return self._comm.Iallgather(_mpi().IN_PLACE, self._present)

    def free(self) -> None:
        """Tell the other ranks that this one leaves, and free our duplicate communicator."""
        _joined.remove(self)
        _exit_requests[:] = [request for request in _exit_requests if not request.Test()]
        _exit_requests.append(self.announce(staying=False))
        self._comm.Free()

    def _meet(self, meeting: Meeting, error: str | None) -> None:
        call = meeting.terms["call"]
        if not self._comm:
            raise RuntimeError(f"The communicator has been freed, but {call} needs it.")
        self.announce(staying=True).Wait()
        if not self._present.all():
            raise RuntimeError(
                f"Rank {self._present.argmin()} has exited, while rank {self.rank} is in {call}. "
                "Every rank must make the same calls, even with no rows."
            )
        reports = self._comm.allgather((error, meeting.terms, meeting.offers[0]))
        errors, terms, offers = zip(*reports, strict=True)
        if error:
            return
        for rank, failure in enumerate(errors):
            if failure:
                raise RuntimeError(f"Rank {rank} failed in {terms[rank]['call']}. {failure}")
        for rank, theirs in enumerate(terms):
            for name, value in terms[0].items():
                if theirs.get(name) != value:
                    raise ValueError(
                        f"The ranks must agree on {name}, but rank 0 has {value} "
                        f"and rank {rank} has {theirs.get(name)}."
                    )
        meeting.offers = list(offers)

    def add(self, arrays: list[Array]) -> list[Array]:
        sums = list(arrays)
        for dtype in (np.float32, np.float64):  # One buffer for each, as a message costs time too.
            members = {i: array for i, array in enumerate(arrays) if array.dtype == dtype}
            if not members:
                continue
            flat = np.concatenate([to_host(array).reshape(-1) for array in members.values()])
            for start in range(0, len(flat), _PIECE):
                self._comm.Allreduce(_mpi().IN_PLACE, flat[start : start + _PIECE])
            for i, array in members.items():
                part, flat = np.split(flat, [array.size])
                sums[i] = to_library(part.reshape(array.shape), library_of(array))
        return sums


_joined: list[_MpiRanks] = []
_exit_requests: list[Any] = []


@functools.cache
def _mpi() -> Any:
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:  # The latter if it finds no MPI library.
        raise ImportError(
            'Several ranks need mpi4py, from "fastgrad[distributed]", and an MPI library, '
            "such as the mpich package."
        ) from error
    return MPI


@functools.cache
def _attribute() -> int:
    def deleted(comm: Any, keyval: int, ranks: _MpiRanks) -> None:
        if comm not in (_mpi().COMM_WORLD, _mpi().COMM_SELF):  # Those go only as MPI ends.
            ranks.free()

    return int(_mpi().Comm.Create_keyval(delete_fn=deleted))


def ranks_of(comm: Any) -> Ranks:
    """Return the ranks of an mpi4py communicator, by default the world's. All must call this."""
    comm = _mpi().COMM_WORLD if comm is None else comm
    if not isinstance(comm, _mpi().Intracomm) or not comm:
        raise TypeError(f"comm must be a live mpi4py Intracomm, such as MPI.COMM_WORLD: {comm!r}.")
    if comm.Get_attr(_attribute()) is None:
        comm.Set_attr(_attribute(), _MpiRanks(comm))
    return comm.Get_attr(_attribute())


@atexit.register
def _leave() -> None:
    """At exit, tell the other ranks or abort them, or they would wait for this one forever."""
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi is None or not mpi.Is_initialized() or mpi.Is_finalized() or mpi.COMM_WORLD.size == 1:
        return
    uncaught = getattr(sys, "last_value", None)
    if uncaught is not None and not hasattr(sys, "ps1"):
        from mpi4py.run import set_abort_status

        set_abort_status(uncaught)
    else:
        mpi.Request.Waitall(_exit_requests + [ranks.announce(staying=False) for ranks in _joined])
