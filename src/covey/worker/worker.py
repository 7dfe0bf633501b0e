"""Starts a supervisor for each shard that the records give to this node."""

import asyncio
from typing import Any, NoReturn

from covey.cluster.instances import RunnerId
from covey.control.routes import ForRunner
from covey.errors import Failure, Fault
from covey.hardware.host import read_memory
from covey.runner.protocol import Submit
from covey.worker.resources import ram_budget, resident_bytes
from covey.worker.supervisor import Supervisor, Workshop


class Worker:
    def __init__(self, workshop: Workshop, memory_limit: int | None) -> None:
        self._workshop, self._view, self._memory_limit = workshop, workshop.view, memory_limit
        self._supervisors: dict[RunnerId, Supervisor] = {}
        workshop.routes.commands.listen(self._deliver)

    async def run(self) -> NoReturn:
        async with asyncio.TaskGroup() as tasks:
            while True:
                for instance in self._view.state.instances.values():
                    for rank, assignment in enumerate(instance.assignments):
                        if assignment.boot == self._view.own.boot and assignment.runner_id not in self._supervisors:
                            self._supervisors[assignment.runner_id] = Supervisor(instance, rank, self._workshop)
                            tasks.create_task(self._supervise(assignment.runner_id))
                await self._view.changed()

    def observe(self) -> dict[str, Any]:
        memory = read_memory()
        held = resident_bytes(each.process.pid for each in self._supervisors.values() if each.process)
        return {"memory": memory, "ram_budget": ram_budget(memory, held, self._memory_limit)}

    async def _supervise(self, runner_id: RunnerId) -> None:
        try:
            await self._supervisors[runner_id].run()
        finally:
            del self._supervisors[runner_id]

    def _deliver(self, message: ForRunner) -> None:
        if supervisor := self._supervisors.get(message.runner_id):
            supervisor.command(message.command)
        elif isinstance(message.command, Submit):
            ticket, gone = message.command.ticket, Failure(Fault.UNAVAILABLE, "The instance was deleted.")
            self._workshop.routes.events.send(ticket.origin, [(ticket, gone)])
