"""Kills one of three ranks of a JAX or MLX job, and times how long the others take to exit.

No launcher watches the ranks. It fails unless both of the others name the rank that was killed.
"""

import json
import os
import socket
import subprocess
import sys
import time

from timing import argument_parser

STARTS = {
    "JAX": """import jax, tutti.jax; tutti.jax.init()
x = jax.numpy.ones(3, device=jax.NamedSharding(jax.make_mesh((3,), ("i",)), jax.P("i")))
call = lambda: x.sum().block_until_ready()""",
    "MLX": """import mlx.core as mx, tutti.mlx; tutti.mlx.init()
call = lambda: mx.eval(mx.distributed.all_sum(mx.ones(3)))""",
}
ACTIVITIES = {"in collectives": "while True: call()", "asleep": "import time; time.sleep(60)"}


def milliseconds_to_end(source: str, victim: int) -> float:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        job = {"TUTTI_SIZE": "3", "TUTTI_ADDRESS": f"127.0.0.1:{listener.getsockname()[1]}"}
    ranks = [
        subprocess.Popen(
            [sys.executable, "-c", source],
            env=os.environ | job | {"TUTTI_RANK": str(rank)},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for rank in range(3)
    ]
    for rank in ranks:
        assert rank.stdout and rank.stdout.readline() == "ready\n"
    time.sleep(0.3)
    start = time.monotonic()
    ranks[victim].kill()
    outputs = [rank.communicate()[0] for rank in ranks]
    milliseconds = 1e3 * (time.monotonic() - start)
    for output in outputs[:victim] + outputs[victim + 1 :]:
        if f"pid {ranks[victim].pid})" not in output.splitlines()[-1]:
            sys.exit(f"rank {victim} was killed, but another rank said: {output}")
    return milliseconds


def main() -> None:
    arguments = argument_parser(__doc__, rounds=10).parse_args()
    results = []
    for framework, start in STARTS.items():
        for activity, rest in ACTIVITIES.items():
            source = f"{start}\ncall()\nprint('ready')\n{rest}"
            times = [milliseconds_to_end(source, turn % 3) for turn in range(arguments.rounds)]
            results.append({"case": f"{framework}, {activity}", "ms": times})
            print(f"{framework}, {activity}: at most {max(times):.0f} ms", flush=True)
    if arguments.json:
        arguments.json.write_text(json.dumps({"ranks": 3, "results": results}, indent=1))


if __name__ == "__main__":
    main()
