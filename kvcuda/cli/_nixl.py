"""Whether NIXL works. It is tried in a process of its own, since its plugins can hang or abort."""

import json
import re
import subprocess
import sys
from importlib.metadata import version

from ..core._ndarray import empty
from ..transfer._agent import SEGMENTS, Agent, NixlAddress, find_nixl
from ._finding import Finding, observed

TIMEOUT_SECONDS = 30
INSTALL = "pip install 'kvcuda[transfer]' and pip install --no-deps nixl-cu13 (or nixl-cu12)"


def check_nixl() -> Finding:
    """At worst a warning, since only transfer sessions need NIXL."""
    script = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import probe; probe()"
    command = [sys.executable, "-c", script, *sys.path]
    try:
        child = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=TIMEOUT_SECONDS
        )
    except subprocess.TimeoutExpired:
        remedy = "Narrow UCX_TLS and UCX_NET_DEVICES to the transports and cards that work."
        return observed("nixl", f"did not start in {TIMEOUT_SECONDS} s", remedy)
    answer = re.search(r'\{"package": .*?\}', child.stdout)  # Plugins print there too.
    if child.returncode or not answer:
        cause = child.stderr.strip().rpartition("\n")[2] or f"status {child.returncode}"
        return observed("nixl", f"unusable: {cause}", f"For transfer sessions, {INSTALL}.")
    facts = json.loads(answer[0])
    detail = "{package} {version}, pyzmq {pyzmq}; UCX starts on loopback".format(**facts)
    return observed("nixl", detail, **facts)


def probe() -> None:
    package, memory = find_nixl()[0], empty(4096, "uint8", device="cpu")
    Agent(NixlAddress(SEGMENTS["pinned"], 0, memory.ptr), memory.nbytes, loopback=True).close()
    print(json.dumps({"package": package, "version": version(package), "pyzmq": version("pyzmq")}))
