"""Direct links between the runners of one instance. Activations never pass through a node."""

import random
import threading
import time
from collections.abc import Callable
from typing import NoReturn

from msgspec import Struct

from covey.errors import CoveyError, Fault
from covey.mesh.config import MeshConfig
from covey.mesh.session import Mesh, Outlet
from covey.mesh.topics import Topic
from covey.runner.protocol import Start
from covey.runner.steps import Step

PORTS = range(52416, 52480)
CONNECT_SECONDS = 30
# When a neighbour goes, its node usually knows why. This is how long a runner leaves it to say so.
_BLAME_DELAY_SECONDS = 2


class Frame(Struct, frozen=True, array_like=True):
    step: Step
    rows: bytes  # token ids to the first stage, hidden states after it


FRAMES = Topic[Frame]("frames", Frame)


def _open_mesh(start: Start) -> tuple[Mesh, int]:
    for port in random.sample(PORTS, len(PORTS)):
        try:
            return Mesh(MeshConfig(credentials=start.credentials, host=start.host, port=port, peers=start.peers)), port
        except CoveyError as error:
            last_error = error
    raise CoveyError(f"No runner port from {PORTS[0]} to {PORTS[-1]} is free.", Fault.UNAVAILABLE) from last_error


class Links:
    def __init__(self, start: Start, fail: Callable[[CoveyError], NoReturn]) -> None:
        self._start, self._fail = start, fail
        self._assignments = start.instance.assignments
        self._ranks = {str(assignment.runner_id): rank for rank, assignment in enumerate(self._assignments)}
        self._present: set[int] = set()
        self.mesh, self.port = _open_mesh(start)

    def address(self, rank: int) -> str:
        return self._assignments[rank % len(self._assignments)].runner_id

    def ring(self, receive: Callable[[Frame], object]) -> Outlet:
        """Takes frames from the rank before this one, and gives the way to the rank after it."""
        self.mesh.listen(FRAMES, self.address(self._start.rank), receive)
        return self.mesh.outlet(FRAMES, self.address(self._start.rank + 1))

    def wait_for_everyone(self, *outlets: Outlet) -> None:
        """Higher ranks dial this one when their shards are ready, however long that takes."""
        self.mesh.watch("runners", self._presence_changed)
        self.mesh.announce("runners", self.address(self._start.rank))
        deadline = time.monotonic() + CONNECT_SECONDS
        while len(self._present) < len(self._assignments) or not all(outlet.has_listener for outlet in outlets):
            unreached = [rank for rank in range(self._start.rank) if rank not in self._present]
            if unreached and time.monotonic() > deadline:
                raise CoveyError(
                    f"Cannot reach the runner on {self._assignments[unreached[0]].node_name} at "
                    f"{self._start.peers[unreached[0]]}. Allow TCP ports {PORTS[0]} to {PORTS[-1]} in its firewall.",
                    Fault.UNAVAILABLE,
                )
            time.sleep(0.01)

    def _presence_changed(self, runner_id: str, is_present: bool) -> None:
        if (rank := self._ranks.get(runner_id)) is None:
            return
        if is_present:
            self._present.add(rank)
        else:
            error = CoveyError(
                f"Lost the link to the runner on {self._assignments[rank].node_name}.", Fault.UNAVAILABLE
            )
            threading.Timer(_BLAME_DELAY_SECONDS, self._fail, [error]).start()
