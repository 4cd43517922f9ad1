#!/bin/bash
# Usage: example.sh SOURCE BUILD COMPILER
#
# Builds the example of a transport as its user would, against an installed tutti. Then it runs a
# job that asks for it by name, and the conformance suite on it.
set -euo pipefail
source=$1 build=$2 compiler=$3
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
prefix=$work/prefix

cmake --install "$build/lib/api" --prefix "$prefix"
cp -r "$source/examples/transport" "$work/source"
cmake -S "$work/source" -B "$work/build" -DCMAKE_CXX_COMPILER="$compiler" \
  -DCMAKE_PREFIX_PATH="$prefix" -DCMAKE_INSTALL_PREFIX="$prefix"
cmake --build "$work/build" --target install

"$compiler" -x c "$source/examples/first.c" -o "$work/first" \
  -I"$prefix/include" -L"$prefix/lib" -Wl,-rpath,"$prefix/lib" -ltutti
output=$(TUTTI_TRANSPORTS=unix,tcp TUTTI_LOG=info "$build/bin/tutti-run" -n 2 "$work/first" 2>&1)
echo "$output"
[[ $output == *"rank 0 is linked to rank 1 through unix"* && $output == *"the sum is 3"* ]]

TRANSPORT_UNDER_TEST=$prefix/lib/tutti/unix.so "$build/tests/conformance_test"
