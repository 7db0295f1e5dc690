"""Real processes on real NIXL, over loopback."""

import pytest

from .helpers import Outcome

OK = Outcome("ok")


@pytest.mark.parametrize("staging", ["auto", "pinned"])
def test_two_processes_exchange_kv_both_ways(dev, remote, ucx, staging):
    if staging == "pinned" and dev.ordinal is None:
        pytest.skip("the host device stages in pinned memory anyway")
    p, d = (remote(name, env=ucx, staging=staging) for name in "pd")
    assert p.get("staging") == ("device" if staging == "auto" and dev.ordinal == 0 else "pinned")
    assert d.connect(p.get("address")) == "p"
    p.send(1, [3, 1, 4, 0, 5, 9, 2, 6, 8, 7], "d")
    d.recv(1, range(10, 20), "p")
    p.recv(2, [20, 23], "d")
    d.send(2, [1, 0], "p")
    assert [each.finish(request) for each in (p, d) for request in (1, 2)] == [OK] * 4
    assert p.wrong_blocks() == d.wrong_blocks() == []
    assert p.get("staging_in_use") == d.get("staging_in_use") == 0
    assert p.exit_status() == d.exit_status() == 0
