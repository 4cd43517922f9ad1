#!/bin/bash
# Usage: perf/two_hosts.sh RATE COMMAND...
# Runs two ranks, each on a core and in a network namespace of its own. The link between them carries
# RATE, such as 1gbit, in each direction. It needs root, and the namespaces are removed when it exits.
set -euo pipefail
if [ $# -lt 2 ]; then
  echo "usage: $0 RATE COMMAND..." >&2
  exit 2
fi
[ "$1" = --inside ] || exec unshare --mount "$0" --inside "$@"
rate=$2
shift 2

mkdir -p /run/netns
mount -t tmpfs tmpfs /run/netns
ip netns add host0
ip netns add host1
ip link add eth0 netns host0 type veth peer name eth0 netns host1
for rank in 0 1; do
  ip -n host$rank address add 192.0.2.$((rank + 1))/24 dev eth0
  ip -n host$rank link set lo up
  ip -n host$rank link set eth0 up
  tc -n host$rank qdisc add dev eth0 root tbf rate "$rate" burst 128kb latency 20ms
done

export TUTTI_SIZE=2 TUTTI_ADDRESS=192.0.2.1:29500
TUTTI_RANK=1 ip netns exec host1 taskset -c 1 "$@" &
TUTTI_RANK=0 ip netns exec host0 taskset -c 0 "$@"
wait $!
