#!/usr/bin/env python
"""Runs the program of the same name in the tutti package, by exec and without importing tutti."""

import importlib.util
import os
import signal
import sys

package = importlib.util.find_spec("tutti")
assert package and package.origin, "the tutti package is not installed"
name = os.path.basename(__file__)
# Python ignores these two signals, and the program and its children would inherit that.
signal.signal(signal.SIGPIPE, signal.SIG_DFL)
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
os.execv(os.path.join(os.path.dirname(package.origin), "bin", name), [name, *sys.argv[1:]])
