# What the scripts that build share. They read this from the root of the checkout.

# The wheel and the tests of the packages compile the library again, which ccache makes cheap.
if command -v ccache >/dev/null; then
  export CMAKE_C_COMPILER_LAUNCHER=ccache CMAKE_CXX_COMPILER_LAUNCHER=ccache
  export CMAKE_CUDA_COMPILER_LAUNCHER=ccache
  export CC=${CC:-cc} CXX=${CXX:-c++} # CMake's own choice, where scikit-build-core would say g++
  export CCACHE_BASEDIR=$PWD          # two folders side by side then name all files alike
fi

# Installs PyPI packages in an environment that has no PyTorch, and whose programs are in $tools.
tools=$PWD/build/python/tools/bin
install_tools() {
  mkdir -p build/python
  (
    flock 9
    [ -x "$tools/uv" ] || { python3 -m venv "${tools%/*}" && "$tools/pip" install --quiet uv; }
    [ $# = 0 ] || "$tools/uv" pip install --quiet --python "$tools/python" "$@"
  ) 9>build/python/lock
}

# both FIRST SECOND: runs two commands side by side, and fails if either does. The output of the
# second follows that of the first.
both() {
  local log first second status=0
  log=$(mktemp)
  (eval "$1") &
  first=$!
  (eval "$2") >"$log" 2>&1 &
  second=$!
  wait $first || status=$?
  wait $second || status=$?
  cat "$log"
  rm "$log"
  return $status
}
