#!/bin/bash
# Usage: softroce guest.sh TESTS [TRANSPORT...]
#
# Runs all the tests that need an RDMA device, in one boot. TESTS is the folder of test programs.
set -uo pipefail
tests=$1
shift
failed=0

# Debian's UCX 1.13 drops its own packets on these devices without the last setting.
export UCX_TLS=rc_v,ud_v UCX_NET_DEVICES=rxe0:1 UCX_UD_VERBS_ETH_DGID_CHECK=n
# These spare each worker seconds of searching the GID table and of registering buffers.
export UCX_IB_GID_INDEX=1 UCX_IB_RX_QUEUE_LEN=128 UCX_IB_RX_BUFS_GROW=128 UCX_IB_TX_BUFS_GROW=128
# Each process would load every vendor's driver, which is slow here. This changes only the guest.
[[ ${SOFTROCE_GUEST-} ]] && find /etc/libibverbs.d -type f ! -name rxe.driver -delete || exit 1

packets() { awk '{sum += $1} END {print sum}' /sys/class/infiniband/rxe*/ports/1/hw_counters/rcvd_pkts; }

# Each program moves megabytes, so the devices must have counted hundreds of packets.
step() {
  local before start=$SECONDS
  before=$(packets)
  "$tests/$1" "${@:2}" || failed=1
  local count=$(($(packets) - before))
  echo "$TRANSPORT_UNDER_TEST: $*: $count packets in $((SECONDS - start)) s"
  ((count >= 250)) || failed=1
}

for TRANSPORT_UNDER_TEST; do
  export TRANSPORT_UNDER_TEST
  # Each UCX link takes a second to make here, so UCX is spared the runs between threads, and gets
  # seeds whose jobs have three ranks.
  unset ONLY_PROCESSES PROPERTY_SEED
  if [[ $TRANSPORT_UNDER_TEST == ucx ]]; then export ONLY_PROCESSES=1 PROPERTY_SEED=5; fi
  step conformance_test
  step rdma_test '[flight]'
  step rdma_test '[job]'
  PROPERTY_RUNS=2 step api_test 'random programs agree with the scalar reference'
  if [[ $TRANSPORT_UNDER_TEST == verbs ]]; then
    step rdma_test '[verbs]'
    "$tests/rdma_test" '[loading]' || failed=1
    LD_PRELOAD=$tests/dma_buf_stand_in.so step rdma_test '[gpu_direct]'
    [[ ! -x $tests/cuda_test ]] || LD_PRELOAD=$tests/dma_buf_stand_in.so step cuda_test '[gpudirect]'
    # UCX has this run outside the guest, over TCP.
    FLIGHT_BYTES=4194304 ONLY_PROCESSES=1 step conformance_test
  fi
done
exit $failed
