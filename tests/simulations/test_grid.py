import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from flwr.app import Message

from fedrt.shared.schema.messages import DoneReply
from fedrt.shared.schema.serialization import parse_reply, serialize_message
from fedrt.simulations.grid import InProcessGrid, InProcessNode


def test_reply_weights_are_freed_without_garbage_collection(request):
    # With a reference cycle, the coordinator would hold every site's update until the next GC.
    gc.disable()
    request.addfinalizer(gc.enable)
    node = InProcessNode(
        lambda message, _: Message(serialize_message(DoneReply(), b"x"), reply_to=message),
        ThreadPoolExecutor(1),
    )
    with closing(InProcessGrid({2: node})) as grid:
        message_ids = grid.push_messages([Message(serialize_message(DoneReply()), 2, "train")])
        while not (replies := grid.pull_messages(message_ids)):
            pass
    array = weakref.ref(replies[0].content["weights"]["packed"])
    assert parse_reply(replies.pop()) == (DoneReply(), b"x")
    assert array() is None
