"""What the routes may use."""

import asyncio
from dataclasses import dataclass

from covey.config.home import Home
from covey.config.settings import Settings
from covey.control.cards import Cards
from covey.control.event_log import EventLog
from covey.control.finder import ModelFinder
from covey.control.ledger import Ledger
from covey.control.placer import Placer
from covey.control.replies import Replies
from covey.control.view import ClusterView


@dataclass(frozen=True)
class Services:
    view: ClusterView
    finder: ModelFinder
    placer: Placer
    cards: Cards
    replies: Replies
    ledger: Ledger
    history: EventLog
    home: Home
    settings: Settings
    closing: asyncio.Event  # set when feeds must end
