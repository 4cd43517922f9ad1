#!/bin/bash
# Usage: rdma.sh PREFIX SCENARIO [ROUNDS] [--json FILE]
#
# Times the tutti in PREFIX beside Open MPI over UCX, on two ranks, with the yardstick's loop.
#
#   ucx-shm, ucx-tcp   tutti over UCX, on this host
#   softroce           tutti over verbs, and ib_write_bw too, in one boot of tests/rdma/softroce
#
# Each line of output is one figure. The libraries alternate, ROUNDS times (default 3).
# --json also writes the allreduce times of every round to a file.
set -euo pipefail
(($# >= 2)) || { sed -n '2,10s/^# \?//p' "$0" >&2; exit 2; }
if [[ ${*: -2:1} == --json ]]; then
  "$0" "${@:1:$#-2}" | awk -v file="${!#}" '
    {print}
    $1 == "allreduce" {
      library = $0; sub(/^[^B]*B +/, "", library); sub(/ +[^ ]+ us$/, "", library)
      rows = rows sprintf("%s{\"bytes\": %d, \"us\": {\"%s\": %s}}", rows ? ", " : "", $2, library, $(NF - 1))
    }
    END {print "{\"results\": [" rows "]}" >file}'
  exit
fi
here=$(dirname "$(realpath "$0")")
prefix=$(realpath "$1") scenario=$2 rounds=${3:-3}
cache=${YARDSTICK_CACHE:-/tmp/yardstick}/rdma

build() {
  mkdir -p "$cache"
  local program=$cache/$1 source=$here/with_$1.cpp compiler=$2
  shift 2
  [[ $program -nt $source && $program -nt $here/harness.hpp && $program -nt $here/element.hpp ]] ||
    "$compiler" -std=c++20 -O2 "$source" -o "$program" "$@"
}

allreduce() {
  local library=$1
  shift
  "$@" $(printf 'allreduce:%s ' "${sizes[@]}") |
    awk -v library="$library" '$1 == "placed" {printf "allreduce %8d B  %-9s %12.2f us\n", $3, library, $4}'
}

# In the guest, rank r has the device rxe<r>.
if [[ ${SOFTROCE_GUEST-} ]]; then
  pick='n=${TUTTI_RANK-$OMPI_COMM_WORLD_RANK}; export UCX_NET_DEVICES=rxe$n:1 TUTTI_VERBS_DEVICES=rxe$n;'
else
  "$here/../../scripts/packages" yardstick >&2
  build mpi mpicxx.openmpi
  build tutti g++ -I"$here/../../include" -L"$prefix/lib" -ltutti
fi
rank=(sh -c "${pick-}"' exec "$@"' sh)
tutti=(env LD_LIBRARY_PATH="$prefix/lib" "$prefix/bin/tutti-run" -n 2 "${rank[@]}")
open_mpi=(mpirun.openmpi --allow-run-as-root -n 2 --mca pml ucx --mca btl self
  --mca pml_ucx_tls any --mca pml_ucx_devices any "${rank[@]}")

sizes=(8 1024 16384 262144 1048576 16777216)
export TUTTI_TRANSPORTS=ucx UCX_NET_DEVICES=lo
case $scenario in
  ucx-shm) ;;
  ucx-tcp) export UCX_TLS=tcp,self ;;
  softroce)
    [[ ${SOFTROCE_GUEST-} ]] || exec "$here/../../tests/rdma/softroce" "$here/rdma.sh" "$prefix" "$scenario" "$rounds"
    sizes=(8 1048576)
    export TUTTI_TRANSPORTS=verbs UCX_TLS=rc_v,ud_v,self UCX_UD_VERBS_ETH_DGID_CHECK=n
    export UCX_IB_GID_INDEX=1
    ;;
  *) echo "rdma.sh: there is no scenario $scenario" >&2; exit 2 ;;
esac

export YARDSTICK_HOP=0 YARDSTICK_STORE=$cache
for ((round = 0; round < rounds; ++round)); do
  allreduce tutti "${tutti[@]}" "$cache/tutti"
  allreduce "Open MPI" "${open_mpi[@]}" "$cache/mpi"
  [[ $scenario == softroce ]] || continue

  # Both count what one rank sends, in 10^6 bytes a second.
  "${tutti[@]}" "$prefix/bin/sendrecv_perf" -b 1M -e 1M -n 16 -w 1 -c 0 |
    awk '$1 == 1048576 {printf "sendrecv_perf %.1f MB/s\n", $1 / $6}'
  write_bw=(ib_write_bw -x 1 -s 1048576 -n 16)
  "${write_bw[@]}" -d rxe1 >/dev/null 2>&1 &
  until ss -Hltn 'sport = 18515' | grep -q .; do sleep 0.1; done
  "${write_bw[@]}" -d rxe0 127.0.0.1 2>/dev/null |
    awk '$1 == 1048576 {printf "ib_write_bw %.1f MB/s\n", $4 * 1.048576}'
  wait
done
