# What the scripts that build share. They read this from the root of the checkout.

# The wheel and the tests of the packages compile the library again, which ccache makes cheap.
if command -v ccache >/dev/null; then
  export CMAKE_C_COMPILER_LAUNCHER=ccache CMAKE_CXX_COMPILER_LAUNCHER=ccache
  export CMAKE_CUDA_COMPILER_LAUNCHER=ccache
  export CC=${CC:-cc} CXX=${CXX:-c++} # CMake's own choice, where scikit-build-core would say g++
  export CCACHE_BASEDIR=$PWD          # two folders side by side then name all files alike
fi

# When root runs the tests, most of them run as nobody, who must be able to read what root has built.
become_nobody=(setpriv --reuid nobody --regid "$(id -g nobody)" --clear-groups)
as_nobody() { "${become_nobody[@]}" "$@"; }
[ "$(id -u)" != 0 ] || umask 022

# Whether the tests' user may run this Python. One that root has installed in its home will not do.
serves_tests() {
  local program
  program=$("$1" -c 'import os, sys; print(os.path.realpath(sys.executable))' 2>/dev/null) &&
    { [ "$(id -u)" != 0 ] || as_nobody test -x "$program"; }
}

# Installs PyPI packages in an environment that has no PyTorch, and whose programs are in $tools.
tools=$PWD/build/python/tools/bin
install_tools() {
  mkdir -p build/python
  (
    flock 9
    if ! { [ -x "$tools/uv" ] && serves_tests "$tools/python"; }; then
      python=python3
      serves_tests $python || python=/usr/bin/python3
      rm -rf build/python/{tools,newest,oldest} build-wheel # All these have one Python.
      $python -m venv "${tools%/*}" && "$tools/pip" install --quiet uv
    fi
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
