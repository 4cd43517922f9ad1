"""Fits a line to points that are spread over the ranks.

tutti-run -n 3 python examples/arrays.py
"""

import numpy as np

import tutti

group = tutti.init()

points = None
if group.rank == 0:
    x = np.linspace(0, 1, 1000)
    points = np.column_stack([x, np.ones_like(x), 3 * x + 1])
mine = group.scatter(points)  # only rank 0 knows the shape

# The normal equations are a sum over the points, so each rank adds its share.
sums = group.allreduce(mine[:, :2].T @ mine)
slope, offset = np.linalg.solve(sums[:, :2], sums[:, 2])
print(f"rank {group.rank} of {group.size}: the line is y = {slope:.2f} x + {offset:.2f}")
