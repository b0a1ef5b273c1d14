"""The passes, in order."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from narrowcast._ir.graph import rewrite
from narrowcast._ir.memory import Kernel
from narrowcast._ir.values import Value
from narrowcast._ir.verifier import verify, verify_lowered
from narrowcast._lowering.block_decoding import lower_block_decode
from narrowcast._lowering.block_encoding import lower_block_encode
from narrowcast._lowering.casts import lower_conversion
from narrowcast._lowering.long_integers import lower_long_integer
from narrowcast._lowering.peepholes import drop_prefetches, expand_definition
from narrowcast._lowering.pieces import cut_into_pieces
from narrowcast._lowering.scaled_casts import lower_scaled_cast, lower_scaled_divide
from narrowcast._lowering.soft_floats import lower_float
from narrowcast._lowering.target import Target
from narrowcast._lowering.words import to_words


def _rules(target: Target) -> Iterator[Callable[[Value], Value | None]]:
    """Each is one pass. What a rule makes is left for the later ones."""
    if target.words:
        yield drop_prefetches
    yield partial(lower_scaled_cast, target=target)
    yield partial(lower_block_encode, target=target)
    yield partial(lower_block_decode, target=target)
    yield partial(lower_scaled_divide, target=target)
    if not target.floats:
        # A definition may use floats. The codecs use definitions in turn, so this pass comes again below.
        yield partial(expand_definition, target=target)
        yield lower_float
    yield partial(lower_conversion, target=target)
    yield partial(expand_definition, target=target)
    if not target.long_integers:
        yield lower_long_integer
    if not target.words:
        yield cut_into_pieces
        yield from target.peepholes


def lower(roots: Sequence[Value], target: Target) -> list[list[Value]]:
    """For each root, what the target's printer takes: one vector, the words that hold its lanes, or an effect."""
    for rule in _rules(target):
        roots = rewrite(roots, rule)
    verify_lowered(roots)
    return to_words(roots, target) if target.words else [[root] for root in roots]


def lower_kernel(kernel: Kernel, target: Target) -> Kernel:
    verify(kernel)
    return kernel._replace(effects=tuple(effect for (effect,) in lower(kernel.effects, target)))
