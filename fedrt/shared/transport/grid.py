"""The Flower Grid through which a ServerApp reaches real sites."""

import threading
from collections.abc import Callable, Iterable
from itertools import islice
from typing import cast

from flwr.app import Context, Message, RecordDict
from flwr.serverapp import Grid, ServerApp

from fedrt.shared.transport.broker import MessageBroker
from fedrt.shared.transport.objects import set_coordinator_identity


class GridStoppedError(Exception):
    """Raised into the ServerApp at its first grid call after `stop_event` is set."""


class BrokerGrid:
    """The two Grid methods that a study uses. For `is_final_reply`, see `iter_replies`."""

    def __init__(
        self, broker: MessageBroker, is_final_reply: Callable[[str, Message], bool]
    ) -> None:
        self.stop_event = threading.Event()
        self._broker = broker
        self._is_final_reply = is_final_reply

    def run_server_app(self, app: ServerApp) -> None:
        set_coordinator_identity(self._broker.flower_run_id)
        app(cast(Grid, self), Context(self._broker.flower_run_id, 1, {}, RecordDict(), {}))

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        self._raise_if_stopped()
        return [self._broker.send_request(message) for message in messages]

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        """Return at most one reply, since each may load a model into memory."""
        self._raise_if_stopped()
        return list(islice(self._broker.iter_replies(message_ids, self._is_final_reply), 1))

    def _raise_if_stopped(self) -> None:
        if self.stop_event.is_set():
            raise GridStoppedError
