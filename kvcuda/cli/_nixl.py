"""Whether NIXL works. It is tried in a process of its own, since its plugins can hang or abort."""

import json
import subprocess
import sys
from importlib import import_module
from importlib.util import find_spec

from ._finding import Finding, observed

TIMEOUT_SECONDS = 30
INSTALL = "pip install --no-deps nixl-cu13 (nixl-cu12 with a CUDA 12 driver)"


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
    if child.returncode:
        cause = child.stderr.strip().rpartition("\n")[2] or f"status {child.returncode}"
        return observed("nixl", f"unusable: {cause}", f"For transfer sessions, {INSTALL}.")
    facts = json.loads(child.stdout.splitlines()[-1])
    return observed("nixl", f"{facts['package']}, with {', '.join(facts['plugins'])}", **facts)


def probe() -> None:
    sys.modules["torch"] = None  # type: ignore[assignment]  # Importing it now fails.
    package = next(filter(find_spec, ("nixl_cu13", "nixl_cu12")), "nixl")
    bindings = import_module(f"{package}._bindings")
    agent = bindings.nixlAgent("doctor", bindings.nixlAgentConfig(False))
    print(json.dumps({"package": package, "plugins": agent.getAvailPlugins()}))
