"""What the routes may use."""

from dataclasses import dataclass

from covey.control.event_log import EventLog
from covey.control.placer import Placer
from covey.control.replies import Replies
from covey.control.view import ClusterView


@dataclass(frozen=True)
class Services:
    view: ClusterView
    placer: Placer
    replies: Replies
    history: EventLog
    default_model: str | None
