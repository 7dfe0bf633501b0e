"""`covey status`."""

import json
from typing import Annotated

import typer
from rich.table import Table

from covey.cli import options
from covey.cli.client import Json, require_node
from covey.cli.instances import Placed, read_instances
from covey.cli.tables import print_plainly, table
from covey.cli.unload import SHORT_ID_LENGTH
from covey.config.settings import load_settings
from covey.units import format_size


def _nodes(state: Json) -> Table:
    rows = table("Node", "Threads", "RAM for models", "GPUs")
    for node_id, offer in sorted(state["nodeOffers"].items()):
        gpus = ", ".join(f"{gpu['description']} ({format_size(gpu['available']['inBytes'])})" for gpu in offer["gpus"])
        memory = format_size(offer["ramBudget"]["inBytes"]) if offer["isWorker"] else "none (--no-worker)"
        rows.add_row(state["nodeIdentities"][node_id]["friendlyName"], str(offer["threads"]), memory, gpus or "-")
    return rows


def _instances(instances: list[Placed]) -> Table:
    rows = table("Instance", "Model", "Context", "Shards")
    for placed in instances:
        shards = "\n".join(f"{part.node_name}: {part.share} ({part.status.lower()})" for part in placed.parts)
        rows.add_row(placed.instance_id[:SHORT_ID_LENGTH], placed.model_id, str(placed.context), shards)
    return rows


def status(
    invocation: typer.Context,
    as_json: Annotated[bool, typer.Option("--json", help="Print the whole of /state.")] = False,
    home: options.HomeFolder = None,
    host: options.Host = None,
    port: options.Port = None,
    api_key: options.ApiKey = None,
) -> None:
    """Show the cluster's nodes and instances."""
    state = require_node(load_settings(invocation.params)).state()
    if as_json:
        typer.echo(json.dumps(state, indent=2))
        return
    instances = list(read_instances(state).values())
    problems = [f"{each.model_id}: {each.failure}" for each in instances if each.failure]
    problems += [node["reason"] for node in state["refusedNodes"]]
    print_plainly(_nodes(state), "", _instances(instances) if instances else "No model is loaded.", *problems)
