"""Fingerprints, by which compiled graphs are found again."""

import numpy as np

from shoal.graph import ops
from shoal.graph.builder import Builder
from shoal.graph.serialization import dumps, fingerprint, loads
from shoal.graph.shapes.binding import bind


def test_a_fingerprint_follows_content_alone():
    def graph(value, op=ops.Add, dtype=np.int32, shape=(4,)):
        builder = Builder()
        constant = builder.constant(np.full(shape, value), dtype)
        return builder.finish(
            {"y": builder.apply(op(), builder.input("x", (None, 4), dtype), constant)}
        )

    graphs = [
        graph(0),
        graph(1),
        graph(0, ops.Sub),
        graph(0, dtype=np.uint32),
        graph(0, shape=(1, 4)),
    ]
    graphs += [bind(graph(0), [np.zeros((rows, 4))]) for rows in (1, 2)]
    assert len(set(map(fingerprint, graphs))) == len(graphs)
    assert [fingerprint(loads(dumps(g))) for g in graphs] == list(map(fingerprint, graphs))
    assert len({fingerprint(np.full(4, value)) for value in range(50)}) == 50  # at reused addresses
