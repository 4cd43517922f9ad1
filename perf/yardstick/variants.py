"""The command and the settings with which each library runs a scenario."""

from __future__ import annotations

import os
from dataclasses import dataclass, field, replace
from pathlib import Path

import programs
from programs import CACHE
from scenarios import Scenario, cpu_list


@dataclass
class Variant:
    """A library with one choice of settings. A column shows the best of its variants."""

    column: str
    command: list[str]
    env: dict[str, str] = field(default_factory=dict)

    def with_settings(self, **env: str) -> Variant:
        return replace(self, env=self.env | env)


def bound(scenario: Scenario, rank_variable: str) -> list[str]:
    """Runs a rank on its CPUs, for launchers whose own binding ignores the caller's affinity."""
    shares = " ".join(map(cpu_list, scenario.shares()))
    pick = f'share() {{ shift ${rank_variable}; echo $1; }}; exec taskset -c $(share {shares}) "$@"'
    return ["sh", "-c", pick, "-"]


def both_sums(variant: Variant, dtype: str) -> list[Variant]:
    """For an MPI with a bfloat16 type: its own sum may be slower than the harness's operator."""
    own = [variant.with_settings(YARDSTICK_OWN_TYPE="1")] if dtype == "bfloat16" else []
    return [variant, *own]


def ucx_settings(scenario: Scenario) -> dict[str, str]:
    return {"UCX_TLS": "self,tcp" if scenario.transport == "tcp" else "self,sm"}


def open_mpi(scenario: Scenario, dtype: str) -> list[Variant]:
    home = str(CACHE / "ompi")
    command = [f"{home}/bin/mpiexec", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
    command += ["-n", str(scenario.ranks), *bound(scenario, "OMPI_COMM_WORLD_RANK")]
    command += [programs.harness("ompi", dtype)]
    env = {f"{part}_PREFIX": home for part in ("OPAL", "PMIX", "PRTE")}
    env |= {"OMPI_MCA_mpi_yield_when_idle": str(int(scenario.oversubscribed))}
    base = Variant("Open MPI", command, env | ucx_settings(scenario))
    ob1 = base.with_settings(
        OMPI_MCA_pml="ob1",
        OMPI_MCA_btl="self,tcp" if scenario.transport == "tcp" else "self,sm",
        OMPI_MCA_btl_tcp_if_include="lo",
    )
    # UCX never yields the core, so with more ranks than cores a call takes milliseconds.
    if scenario.oversubscribed:
        return [ob1]
    ucx = base.with_settings(
        OMPI_MCA_pml="ucx", OMPI_MCA_pml_ucx_tls="any", OMPI_MCA_pml_ucx_devices="any"
    )
    # Open MPI has no bfloat16 type, and does not pass a user operator to UCC.
    if dtype == "bfloat16":
        return [ob1, ucx]
    ucc = ob1.with_settings(OMPI_MCA_coll_ucc_enable="1", OMPI_MCA_coll_ucc_priority="100")
    return [ob1, ucx, replace(ucc, column="UCC")]


def mpich(scenario: Scenario, dtype: str) -> list[Variant]:
    if scenario.oversubscribed:  # MPICH never yields the core.
        return []
    command = [f"{CACHE}/mpich/bin/mpiexec", "-n", str(scenario.ranks)]
    command += [*bound(scenario, "PMI_RANK"), programs.harness("mpich", dtype)]
    env = {"MPIR_CVAR_NOLOCAL": str(int(scenario.transport == "tcp")), "FI_PROVIDER": "tcp"}
    return both_sums(Variant("MPICH", command, env | ucx_settings(scenario)), dtype)


def under_intel_mpi(column: str, program: str, scenario: Scenario) -> Variant:
    """Intel's launcher divides the caller's CPUs among the ranks."""
    home = CACHE / "impi"
    env = {"I_MPI_ROOT": str(home), "PATH": f"{home}/bin:{os.environ['PATH']}"}
    env |= {"I_MPI_FABRICS": "shm", "FI_PROVIDER": "tcp", "FI_PROVIDER_PATH": f"{home}/lib"}
    if scenario.transport == "tcp":
        env |= {"I_MPI_FABRICS": "ofi", "I_MPI_SHM": "off", "I_MPI_COLL_INTRANODE": "pt2pt"}
    if scenario.oversubscribed:
        env |= {"I_MPI_THREAD_YIELD": "2", "I_MPI_SPIN_COUNT": "1"}
    return Variant(column, [f"{home}/bin/mpiexec", "-n", str(scenario.ranks), program], env)


def intel_mpi(scenario: Scenario, dtype: str) -> list[Variant]:
    variants = [under_intel_mpi("Intel MPI", programs.harness("impi", dtype), scenario)]
    if scenario.transport == "shm":
        variants += [variants[0].with_settings(I_MPI_SHM_HEAP="1", YARDSTICK_OWN_MEMORY="1")]
    return [each for variant in variants for each in both_sums(variant, dtype)]


def oneccl(scenario: Scenario, dtype: str) -> list[Variant]:
    cores = scenario.cores_per_rank
    base = under_intel_mpi("oneCCL", programs.harness("ccl", dtype), scenario).with_settings(
        **programs.library_path(CACHE / "ccl/lib", CACHE / "impi/lib"),
        CCL_ROOT=str(CACHE / "ccl"),
        CCL_KVS_IFACE="lo",
        CCL_LOG_LEVEL="error",
        CCL_ATL_TRANSPORT="mpi",
        CCL_WORKER_OFFLOAD="0",
    )
    # Blocking MPI calls on the caller's thread; an allreduce is split among OpenMP threads.
    blocking = base.with_settings(CCL_ATL_SYNC_COLL="1", OMP_NUM_THREADS=str(cores))
    # Without workers, the caller polls libfabric and never yields the core.
    if scenario.oversubscribed:
        return [blocking]
    ofi = base.with_settings(CCL_ATL_TRANSPORT="ofi")
    if scenario.transport == "shm":
        ofi = ofi.with_settings(CCL_ATL_SHM="1", FI_PROVIDER="shm,tcp")
    if cores == 1:
        return [blocking, ofi]
    # The caller spins while it waits for the workers, so it keeps one core.
    workers = {"CCL_WORKER_OFFLOAD": "1", "CCL_WORKER_COUNT": str(cores - 1)}
    return [blocking, ofi.with_settings(**workers), base.with_settings(**workers)]


def gloo(scenario: Scenario, dtype: str) -> list[Variant]:
    """The ranks are not bound, since each has a second thread for its sockets."""
    start = f'RANK=$r WORLD_SIZE={scenario.ranks} "$@" &'
    each = f"for r in $(seq 0 {scenario.ranks - 1}); do {start} done; wait"
    return [Variant("Gloo", ["sh", "-c", each, "-", programs.harness("gloo", dtype)])]


def floor(scenario: Scenario, dtype: str) -> list[Variant]:
    if (scenario.ranks, scenario.cores) != (2, 2):
        return []
    shm = {"floor": "staged", "floor mapped": "mapped"}
    return [
        Variant(column, [programs.harness("floor", dtype)], {"YARDSTICK_FLOOR": mode})
        for column, mode in (shm if scenario.transport == "shm" else {"floor": "tcp"}).items()
    ]


def others(scenario: Scenario, dtype: str) -> list[Variant]:
    libraries = (open_mpi, intel_mpi, mpich, oneccl, gloo, floor)
    return [variant for library in libraries for variant in library(scenario, dtype)]


def tutti(scenario: Scenario, dtype: str, prefix: Path, column: str = "tutti") -> list[Variant]:
    """tutti-run divides the caller's CPUs among the ranks."""
    program, env = programs.tutti_harness(prefix, dtype)
    if scenario.transport == "tcp":
        env["TUTTI_TRANSPORTS"] = "tcp"
    command = [f"{prefix.resolve()}/bin/tutti-run", "-n", str(scenario.ranks), program]
    variants = [Variant(column, command, env)]
    if scenario.transport == "shm":
        variants += [Variant(f"{column} mapped", command, env | {"YARDSTICK_OWN_MEMORY": "1"})]
    if scenario.cores_per_rank > 1 and column == "tutti":
        variants += [Variant("tutti 1 thread", command, env | {"TUTTI_THREADS": "1"})]
    return variants
