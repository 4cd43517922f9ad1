"""Keeps the tests' traffic on loopback, and their ranks on one thread each."""

import os

import pytest

for name in list(os.environ):
    if name.startswith("TUTTI_"):
        del os.environ[name]
os.environ.update(
    PYTHONPATH=os.path.dirname(__file__),  # for warm_up.py
    TUTTI_INTERFACE="lo",
    TUTTI_TIMEOUT="60",
    GLOO_SOCKET_IFNAME="lo",
    TORCH_FR_DUMP_ON_TIMEOUT="0",  # or each test of a failure would write to the home folder
    RES_OPTIONS="attempts:0",  # or a TCPStore would ask a DNS server for the name of each peer
    OMP_NUM_THREADS="1",
    OPENBLAS_NUM_THREADS="1",
    TORCHINDUCTOR_COMPILE_THREADS="1",
)
pytest.register_assert_rewrite("ranks")


@pytest.fixture(params=["threads", "processes"])
def on_ranks(request):
    """Runs the test with each kind of rank."""
    import ranks

    return getattr(ranks, f"on_{request.param}")
