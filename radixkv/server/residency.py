"""Follows where the schedulers' blocks lie, and passes that on to routers as the state of one cache."""

from collections.abc import Callable, Sequence

from radixkv.core import commands, messages, wire
from radixkv.core.view import View, merged

Subscriber = Callable[[wire.Change], None]


class ResidencyFeed:
    """One group reports only while a router listens. Several always do, since placement needs their views."""

    def __init__(self, tell: Callable[[commands.Command], None]) -> None:
        self._tell = tell
        self._views: Sequence[View] = ()
        self._subscribers: set[Subscriber] = set()
        self._next_serials: dict[int, int] = {}  # by group; a group is absent until its next complete report

    def follow(self, views: Sequence[View]) -> None:
        """Keeps a view for each group up to date from now on."""
        self._views = views
        self._ask_again()

    def subscribe(self, subscriber: Subscriber) -> None:
        """Sends the subscriber a complete report, and then every change."""
        self._subscribers.add(subscriber)
        if self._views:
            subscriber(merged(self._views, wire.Change(complete=True)))
        else:
            self._ask_again()

    def unsubscribe(self, subscriber: Subscriber) -> None:
        self._subscribers.discard(subscriber)
        if not self._watching:
            self._tell(commands.Watch(False))

    def handle(self, event: messages.Event) -> None:
        if not (isinstance(event, messages.Residency) and self._watching):
            return
        expected = self._next_serials.get(event.group)
        if event.complete or event.serial == expected:
            self._next_serials[event.group] = event.serial + 1
            self._pass_on(event)
        elif expected is not None:
            self._ask_again()

    @property
    def _watching(self) -> bool:
        return bool(self._views or self._subscribers)

    def _ask_again(self) -> None:
        self._next_serials.clear()
        self._tell(commands.Watch(True))

    def _pass_on(self, event: messages.Residency) -> None:
        change = wire.Change(event.complete, event.gone, event.host, event.gpu, event.nvme_gone, event.nvme)
        if self._views:
            self._views[event.group].apply(change)
            if self._subscribers:
                change = merged(self._views, change)
        for subscriber in self._subscribers:
            subscriber(change)
