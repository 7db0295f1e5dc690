"""Raising at each line of a call in turn, as SQLite's tests fail each allocation in turn.

A signal's handler runs only in Python frames, so their lines are all the places where it can raise.
The standard library's count too.
"""

import faulthandler
import sys
from collections import Counter
from functools import partial
from pathlib import Path
from unittest.mock import patch

from .. import helpers

PATIENCE = 60  # Seconds that only a hang takes.
TESTS = str(Path(__file__).parents[1])

stderr = 2  # Where the stacks of a hang go.

eventually = partial(helpers.eventually, patience=PATIENCE / 6)


class Interrupt(BaseException):
    pass


class World:
    """Objects in a known state. A scenario prepares them further, and returns the call to break."""

    may_break = True

    def state(self):
        """What the call changes, in a form that compares equal between worlds."""

    def probe(self):
        """A call that changes nothing, but raises if the object is broken."""

    def use(self):
        """Go on, check every byte, and at the end that nothing is held."""

    def close(self):
        """Close everything, broken or not, and check what is left behind."""


def trace(call, target=None):
    """Returns the points that `call` passed, and the Interrupt that it raised at `target`."""
    points, visits = [], Counter()

    def on_event(frame, event, _):
        if frame.f_code.co_filename.startswith(TESTS):
            return None
        if event in ("call", "line"):
            visits[place := (frame.f_code.co_filename, frame.f_lineno, event)] += 1
            points.append(point := (*place, visits[place]))
            if point == target:
                raise Interrupt(point)
        return on_event

    def unless_ours(report, hook=sys.unraisablehook):
        if report.exc_type is not Interrupt:  # Python drops one that lands in a weakref's callback.
            hook(report)

    with patch.object(sys, "unraisablehook", unless_ours):
        before = sys.gettrace()
        sys.settrace(on_event)
        try:
            # Raising at an `except` line leaves Python's current exception set. A generator has
            # its own, which ends with it.
            next(call() for _ in "1")
        except Interrupt as interrupt:
            return points, interrupt
        finally:
            sys.settrace(before)
    return points, None


def is_broken(world):
    try:
        world.probe()
    except RuntimeError as error:
        if "is broken: a call was interrupted" not in str(error):
            raise
        return True
    return False


def sweep(make_world, scenario, most):
    """Interrupt the scenario's call at up to `most` points, evenly spread, each in a new world."""
    for _ in range(2):  # The first run also imports modules and fills caches.
        call = scenario(world := make_world())
        before = world.state()
        points, _ = trace(call)
        after = world.state()
        world.use()
        world.close()
    points = [point for point in points if point[-1] <= 2]  # A loop's later turns add little.
    outcomes = Counter()
    for point in points[:: -(-len(points) // most) or 1]:
        faulthandler.dump_traceback_later(PATIENCE, exit=True, file=stderr)
        try:
            call = scenario(world := make_world())
            _, interrupt = trace(call, point)  # Its traceback lives on, as in an `except` block.
            outcomes[outcome := "broken" if is_broken(world) else "usable"] += bool(interrupt)
            if outcome == "broken":
                assert world.may_break
            else:
                assert world.state() in (before, after)
                del interrupt
                world.use()
            world.close()
        except BaseException as error:
            error.add_note(f"after an interrupt at {point}")
            raise
        finally:
            faulthandler.cancel_dump_traceback_later()
    assert outcomes.total() or not points
    print(f"of {len(points)} points: {dict(outcomes)}")
    return outcomes
