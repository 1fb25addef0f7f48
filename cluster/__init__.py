"""Runs networks on Ray. It is the only layer that imports Ray.

`driver`, `controller`, `worker` and `daemon` are the four kinds of process; the rest they share.
"""

import os

# Ray reads these as it is imported. Without the second it aims a socket at a public address to
# learn its own, and without the third `uv run` makes it upload the working folder. Without the
# fourth, a call that comes after a runtime has closed starts a new Ray with Ray's own defaults.
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
os.environ["RAY_ENABLE_UV_RUN_RUNTIME_ENV"] = "0"
os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"
