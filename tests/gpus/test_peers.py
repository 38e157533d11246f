"""The connections between ranks."""

import queue
import threading

import torch.distributed as dist

from dp_lessons.gpus.collectives.peers import Peers


def test_a_rank_that_leaves_at_once_has_sent_what_it_kept_for_a_later_one():
    process_ended = threading.Event()

    class SlowToConnect(Peers):
        def _attach(self, rank, connection, sends):
            if process_ended.wait(0.3 * sends):
                connection.close()
            else:
                super()._attach(rank, connection, sends)

    store, heard = dist.HashStore(), [queue.Queue(), queue.Queue()]
    first = SlowToConnect(0, lambda rank, message, data: heard[0].put(message))
    second = Peers(1, lambda rank, message, data: heard[1].put(message))
    first.join(store)
    first.send(1, {"from": 0})
    second.join(store)
    second.send(0, {"from": 1})
    assert heard[0].get(timeout=60) == {"from": 1}
    first.close()
    process_ended.set()
    assert heard[1].get(timeout=60) == {"from": 0}
    second.close()
