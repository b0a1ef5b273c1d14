"""Any call, on any shape and layout, with any scheme and options, gives the oracle's bytes."""

import random

from tests.api.harness import matrix
from tests.api.random_calls import KINDS, RandomCall


@matrix(kind=KINDS, seed=range(200), thin=0.05)
def test_a_random_call(backend, kind, seed):
    call = RandomCall(backend, random.Random(f"{kind} {seed}"))
    try:
        getattr(call, f"check_{kind}")()
    except Exception as error:
        error.add_note(f"drawn: {call.drawn}")
        raise
