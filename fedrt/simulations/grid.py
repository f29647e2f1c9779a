"""A Flower Grid whose nodes are ClientApps in this process."""

import itertools
from collections.abc import Iterable, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass
from threading import Lock

from flwr.app import Context, Message, RecordDict
from flwr.clientapp import ClientApp

from fedrt.shared.transport.objects import set_coordinator_identity, set_message_id

FLOWER_RUN_ID = 1
PULL_TIMEOUT_S = 0.02


@dataclass(frozen=True)
class InProcessNode:
    app: ClientApp
    executor: ThreadPoolExecutor  # one per device: torch keeps large per-thread caches


def create_node_context(node_id: int) -> Context:
    return Context(FLOWER_RUN_ID, node_id, {}, RecordDict(), {})


class InProcessGrid:
    """The subset of Grid that the ServerApp uses. Each node handles its messages in order."""

    def __init__(self, nodes: Mapping[int, InProcessNode]) -> None:
        set_coordinator_identity(FLOWER_RUN_ID)
        self._nodes = nodes
        self._reply_futures: dict[str, Future[Message]] = {}
        # Completion signals only: holding the replies would keep their weights in memory.
        self._last_futures_by_node: dict[int, Future[None]] = {}
        self._message_counter = itertools.count(1)
        self._lock = Lock()

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        return [self._push_message(message) for message in messages]

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        ids_by_future = {self._reply_futures[message_id]: message_id for message_id in message_ids}
        done, _ = wait(ids_by_future, PULL_TIMEOUT_S, FIRST_COMPLETED)
        return [self._reply_futures.pop(ids_by_future[future]).result() for future in done]

    def close(self) -> None:
        for node in self._nodes.values():
            node.executor.shutdown(cancel_futures=True)

    def _push_message(self, message: Message) -> str:
        node_id, reply, completion = message.metadata.dst_node_id, Future[Message](), Future[None]()

        def process_message() -> None:
            try:
                reply.set_result(self._deliver_message(message))
            except Exception as error:
                reply.set_exception(error)
            completion.set_result(None)

        def submit_message(_: object = None) -> None:
            with suppress(RuntimeError):  # the grid has closed
                self._nodes[node_id].executor.submit(process_message)

        with self._lock:
            message_id = set_message_id(message, str(next(self._message_counter)))
            previous_completion = self._last_futures_by_node.get(node_id)
            self._reply_futures[message_id], self._last_futures_by_node[node_id] = reply, completion
        if previous_completion:
            previous_completion.add_done_callback(submit_message)
        else:
            submit_message()
        return message_id

    def _deliver_message(self, message: Message) -> Message:
        node_id = message.metadata.dst_node_id
        return self._nodes[node_id].app(message, create_node_context(node_id))
