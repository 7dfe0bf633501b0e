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
    rows = table("Node", "Threads", "RAM for models", "Memory speed", "Disk free", "GPUs")
    for node_id, offer in sorted(state["nodeOffers"].items()):
        gpus = ", ".join(f"{gpu['description']} ({format_size(gpu['available']['inBytes'])})" for gpu in offer["gpus"])
        memory = format_size(offer["ramBudget"]["inBytes"]) if offer["isWorker"] else "none (--no-worker)"
        name = state["nodeIdentities"][node_id]["friendlyName"] + (
            " (coordinator)" if node_id == state["coordinator"] else ""
        )
        rows.add_row(
            name,
            str(offer["threads"]),
            memory,
            f"{format_size(offer['bytesPerSecond'])}/s" if offer["isWorker"] else "-",
            format_size(state["nodeDisk"][node_id]["available"]["inBytes"]),
            gpus or "-",
        )
    return rows


def _links(state: Json) -> Table:
    rows = table("Link", "Address", "Delay", "Bandwidth")
    for source, sinks in sorted(state["topology"]["connections"].items()):
        for sink, (edge,) in sorted(sinks.items()):
            if source < sink:
                names = " to ".join(state["nodeIdentities"][key]["friendlyName"] for key in (source, sink))
                delay, bandwidth = edge["delaySeconds"], edge["bytesPerSecond"]
                figures = ("-", "-") if delay is None else (f"{1000 * delay:.2f} ms", f"{format_size(bandwidth)}/s")
                rows.add_row(names, edge["sinkMultiaddr"]["ip_address"], *figures)
    return rows


def _instances(instances: list[Placed]) -> Table:
    rows = table("Instance", "Model", "Context", "Predicted", "Shards")
    for placed in instances:
        shards = "\n".join(f"{part.label} ({part.status.lower()})" for part in placed.parts)
        rows.add_row(
            placed.instance_id[:SHORT_ID_LENGTH],
            placed.model_id,
            str(placed.context),
            f"{placed.details['predictedTokensPerSecond']:.1f}/s",
            shards,
        )
    return rows


def status(
    invocation: typer.Context,
    as_json: Annotated[bool, typer.Option("--json", help="Print the whole of /state.")] = False,
    home: options.HomeFolder = None,
    host: options.Host = None,
    port: options.Port = None,
    api_key: options.ApiKey = None,
) -> None:
    """Show the cluster's nodes, links, instances and shards."""
    state = require_node(load_settings(invocation.params)).state()
    if as_json:
        typer.echo(json.dumps(state, indent=2))
        return
    instances = list(read_instances(state).values())
    problems = [f"{each.model_id}: {each.failure}" for each in instances if each.failure]
    problems += [node["reason"] for node in state["refusedNodes"]]
    links: list[Table | str] = [_links(state), ""] if len(state["nodeOffers"]) > 1 else []
    print_plainly(_nodes(state), "", *links, _instances(instances) if instances else "No model is loaded.", *problems)
