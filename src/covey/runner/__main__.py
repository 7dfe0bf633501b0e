"""A runner process. Its one argument is the descriptor of the socket to its node."""

import os
import queue
import sys
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from covey.chat.tokenizer import Tokenizer
from covey.cluster import reports
from covey.engines.llamacpp.stage import LlamaStage
from covey.engines.llamacpp.tokenizer import GgufTokenizer
from covey.engines.stage import Stage
from covey.errors import CoveyError, Fault
from covey.models.checkpoint import GGUF_VOCABULARY
from covey.runner.channel import Channel
from covey.runner.follower import follow
from covey.runner.lead import Lead
from covey.runner.links import Frame, Links
from covey.runner.protocol import Listening, Start


def _fail(channel: Channel, error: CoveyError) -> NoReturn:
    channel.report(reports.RunnerFailed(error.failure))
    os._exit(1)


def _load_tokenizer(start: Start, weights: list[Path]) -> Tokenizer:
    if start.instance.card.source.selection.import_type:
        from covey.chat.hf_tokenizer import HfTokenizer  # only this kind of lead pays for the library

        return HfTokenizer(weights[0].parent)
    separate = weights[0].with_name(GGUF_VOCABULARY)
    return GgufTokenizer(weights if start.in_place else [separate])


def _load_stage(start: Start, weights: list[Path], channel: Channel) -> Stage:
    assignment = start.instance.assignments[start.rank]
    layers = assignment.shard.end - assignment.shard.start

    def progress(fraction: float) -> None:
        channel.report(reports.RunnerLoading(int(fraction * layers), layers))

    progress(0)
    capacity, offload = start.instance.capacity, assignment.allocation.offload
    stage = LlamaStage(weights, assignment.shard, capacity, start.threads, offload, progress)
    channel.report(reports.RunnerLoaded())
    channel.report(reports.RunnerWarmingUp())
    stage.warm_up()
    return stage


def _serve(start: Start, channel: Channel) -> NoReturn:
    shard = start.instance.assignments[start.rank].shard
    inbox = queue.SimpleQueue[Any]()
    onward: Callable[[Frame], None] = inbox.put
    if not shard.is_whole:
        links = Links(start, partial(_fail, channel))
        outlet = links.ring(inbox.put)
        channel.send(Listening(links.port))
        links.wait_for_everyone(outlet)
        onward = outlet.send
    channel.report(reports.RunnerConnected())

    weights = [Path(os.fsdecode(path)) for path in start.weights]
    stage = _load_stage(start, weights, channel)
    if not shard.is_lead:
        channel.report(reports.RunnerReady())
        follow(stage, shard.is_first, inbox, onward, channel)
    lead = Lead(start.instance, stage, _load_tokenizer(start, weights), channel, inbox, onward)
    channel.report(reports.RunnerReady())
    lead.run()


def main() -> NoReturn:
    channel = Channel(int(sys.argv[1]))
    start = channel.commands.get()
    assert isinstance(start, Start)
    try:
        _serve(start, channel)
    except CoveyError as error:
        _fail(channel, error)
    except Exception as error:
        traceback.print_exc()
        _fail(channel, CoveyError(f"The runner failed: {error}.", Fault.INTERNAL))


if __name__ == "__main__":
    main()
