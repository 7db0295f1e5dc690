"""Each scenario runs in a child process, which has a network of its own with only loopback."""

import os
import subprocess
import sys

import numpy as np
import pytest

import kvcuda as kv
from kvcuda.prefix._events import EventOptions

from ..helpers import ROOT
from .dynamo import EVENTS, REPLAY, Indexer, comes_to
from .helpers import PATIENCE, Engine, N, numbered, prompt
from .server import FULL, STATE, Server, window

PYTHON = os.environ.get("KVCUDA_DYNAMO_PYTHON", sys.executable)
UNSHARE = "unshare", "--map-root-user", "--net"


def in_each_tier(prefix, tokens):
    """`lookup`, as if there were no slower tier than each one."""
    group, chain = prefix._tiers.groups[0], prefix._read_prompt(tokens, None, None, None)
    gpu, cpu = (
        manager.depth(chain.keys, chain.deepest_hit) * N
        for manager in (group.manager, group.host.manager)
    )
    return {"gpu": gpu, "cpu": max(gpu, cpu), "disk": prefix.lookup(tokens)}


def churn(indexer, runtime):
    """Returns every answer that the two agreed on."""
    rng, answers = np.random.default_rng(0), []
    prompts = [prompt("".join(rng.choice(list("abc"), rng.integers(1, 6)))) for _ in range(40)]
    for turn, tokens in enumerate(prompts * 2):
        runtime.serve(tokens)
        runtime.stream.synchronize()
        runtime.prefix.flush()
        for other in prompts if turn % 10 == 9 else [tokens]:
            answers.append(in_each_tier(runtime.prefix, other))
            comes_to(lambda: indexer.match(other), answers[-1])  # noqa: B023
    runtime.prefix.reset("tiny@2")
    for tokens in prompts:
        comes_to(lambda: indexer.match(tokens)["disk"], 0)  # noqa: B023
    return answers


def stores_and_evictions(indexer, s, folder):
    with Engine(s, 8, host=16, disk=folder, disk_blocks=40, events=EVENTS) as engine:
        indexer.follow(engine)
        answers = churn(indexer, engine)
    assert any(0 < each["gpu"] < each["cpu"] for each in answers)
    assert any(each["gpu"] == 0 < each["cpu"] for each in answers)
    assert any(0 < each["cpu"] < each["disk"] for each in answers)


def groups(indexer, s, folder):
    """Dynamo goes by the full group alone."""
    with Server(s, (window(N), STATE, FULL), blocks=5, events=EVENTS) as server:
        indexer.follow(server)
        for name in "abc", "abd", "ef":
            server.serve(prompt(name))
        for name, depth in ("ef", 2), ("abc", 2):
            comes_to(lambda: indexer.match(prompt(name))["gpu"], depth * N)  # noqa: B023


def tenants(indexer, s, folder):
    tokens = prompt("abcdef")
    with Engine(s, 64, events=EVENTS) as engine:
        indexer.follow(engine)

        def publish(count, salt=None, **options):
            with engine.prefix.open(tokens, salt, stream=s, **options) as seq:
                for end in 1, count:
                    seq.publish(end * N)
                    engine.settle()

        publish(6, b"alice")
        publish(6, "")
        publish(6, extras={"adapter": 7})
        publish(6, extras_at={0: "an image"})
        publish(5, "alice", extras="math")
        publish(4, extras="math")
        publish(3, "alice")
        publish(2, "bob")
        for depth, options in (
            (2, {"cache_salt": "bob"}),
            (3, {"cache_salt": "alice"}),
            (4, {"lora_name": "math"}),
            (5, {"cache_salt": "alice", "lora_name": "math"}),
            (0, {"cache_salt": "carol"}),
            (0, {}),
        ):
            comes_to(lambda: indexer.match(tokens, **options)["disk"], depth * N)  # noqa: B023


def a_late_start(indexer, s, folder):
    with Engine(s, 1000, events=EventOptions(EVENTS, replay=REPLAY)) as engine:
        for number in range(3):
            engine.serve(numbered(number, 3))
        indexer.follow(engine, replay_endpoint=REPLAY)
        for number in range(3):
            comes_to(lambda: indexer.match(numbered(number, 3))["gpu"], 3 * N)  # noqa: B023


def succeeds(*command):
    return subprocess.run(["env", *command], capture_output=True, check=False).returncode == 0


@pytest.fixture(scope="module")
def dynamo():
    if not succeeds(PYTHON, "-c", "import dynamo._core"):
        pytest.skip(
            "needs ai-dynamo-runtime, here or in the Python that KVCUDA_DYNAMO_PYTHON names"
        )
    if not succeeds(*UNSHARE, "true"):
        pytest.skip("needs to make a network namespace with unshare")


@pytest.mark.parametrize("scenario", [stores_and_evictions, groups, tenants, a_late_start])
def test_dynamo_agrees_with_lookup(dynamo, scenario, tmp_path):
    command = *UNSHARE, sys.executable, "-m", __name__, scenario.__name__, tmp_path
    result = subprocess.run(
        command, cwd=ROOT, capture_output=True, text=True, timeout=6 * PATIENCE, check=False
    )
    assert result.returncode == 0, result.stdout + result.stderr


if __name__ == "__main__":
    with Indexer(PYTHON) as running:
        globals()[sys.argv[1]](running, kv.Device("cpu").stream(), sys.argv[2])
