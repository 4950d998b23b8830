"""Runs one of Flower's strategies. It imports nothing of fedveil, so any Python with Flower can run it.

Arguments: the updates (.npy), the rule, the number of attackers to tolerate, and the result (.npy).
It prints the fewest CPU seconds that the strategy took in three turns.
"""

import gc
import sys
import time

import numpy as np
from flwr.app import ArrayRecord, Message, Metadata, MetricRecord, RecordDict
from flwr.serverapp import strategy


def main(source: str, rule: str, tolerate: int, target: str) -> None:
    updates = np.load(source)
    count = len(updates)
    chosen = {
        "fedavg": strategy.FedAvg(),
        "median": strategy.FedMedian(),
        "trimmed-mean": strategy.FedTrimmedAvg(beta=(tolerate + 0.5) / count),
        "krum": strategy.Krum(num_malicious_nodes=tolerate),
        "multi-krum": strategy.MultiKrum(num_malicious_nodes=tolerate, num_nodes_to_select=count - tolerate),
        "bulyan": strategy.Bulyan(num_malicious_nodes=tolerate),
    }[rule]
    # Flower's Bulyan collects garbage once for each reply. This keeps the imported modules out of that.
    gc.freeze()
    seconds = []
    for _ in range(3):
        # Some strategies empty the replies that they are given.
        replies = [_reply(node, update) for node, update in enumerate(updates)]
        start = time.process_time()
        arrays, _ = chosen.aggregate_train(1, replies)
        seconds.append(time.process_time() - start)
    print(min(seconds))
    np.save(target, arrays.to_numpy_ndarrays()[0])


def _reply(node: int, update: np.ndarray) -> Message:
    content = RecordDict({"arrays": ArrayRecord([update]), "metrics": MetricRecord({"num-examples": 1})})
    metadata = Metadata(
        run_id=1,
        message_id="",
        src_node_id=node,
        dst_node_id=0,
        reply_to_message_id="",
        group_id="",
        created_at=time.time(),
        ttl=3600,
        message_type="train",
    )
    return Message(content=content, metadata=metadata)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]), sys.argv[4])
