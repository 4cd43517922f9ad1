"""Heat spreads along a rod whose cells are shared out among the ranks, as in an mpi4py program.

tutti-run -n 3 python examples/heat.py
"""

import numpy as np

import tutti

group = tutti.init()
problem = group.broadcast_object({"cells": 100, "steps": 50} if group.rank == 0 else None)

count = len(range(*tutti.blocks(problem["cells"], group.size)[group.rank]))
first = int(group.scan(count, exclusive=True))  # the number of cells on the ranks before this one
rod = np.pad(np.sin(np.arange(first, first + count)) ** 2, 1)  # with a ghost cell at each end

# The ranks at the ends have no neighbor on one side, so their outer ghost cells stay cold.
left = group.rank - 1 if group.rank > 0 else None
right = group.rank + 1 if group.rank < group.size - 1 else None
for _ in range(problem["steps"]):
    group.sendrecv(rod[-2:-1], dst=right, src=left, out=rod[:1])
    group.sendrecv(rod[1:2], dst=left, src=right, out=rod[-1:])
    rod[1:-1] += 0.25 * np.diff(rod, 2)

reports = group.gather_object((f"cells {first} to {first + count - 1}", rod[1:-1]))
if reports is not None:
    for rank, report in enumerate(reports):
        print(f"rank {rank} has {report[0]}")
    whole = np.pad(np.sin(np.arange(problem["cells"])) ** 2, 1)
    for _ in range(problem["steps"]):
        whole[1:-1] += 0.25 * np.diff(whole, 2)
    joined = np.concatenate([part for _, part in reports])
    print("the same as in one process:", np.allclose(joined, whole[1:-1]))
