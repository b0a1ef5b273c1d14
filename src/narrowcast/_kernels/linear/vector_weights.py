"""A step's weights, from one row, in a CPU's vector registers. A *position* is a vector's place among the step's."""

import itertools
from collections import defaultdict
from operator import or_

from narrowcast._codecs import factors
from narrowcast._ir.control import rarely
from narrowcast._ir.values import Value, concatenate, shuffle
from narrowcast._kernels.linear.results import scales_each_sum
from narrowcast._kernels.linear.runs import Run
from narrowcast._kernels.linear.staging import Staging
from narrowcast._spec.formats import FLOAT32


class VectorWeights:
    def __init__(self, run: Run, staging: Staging) -> None:
        product, packed = run.product, run.packed()
        self._run, self._staging = run, staging
        self._vectors, decoded_unit, self.is_unusual = staging.decoded(packed)
        self._shared_columns = product.shared_columns(run.length)
        self._factors = self._zero_points = self._offsets = None
        if scales_each_sum(product):
            return
        scheme, unit = product.scheme, factors.unit(product.scheme.element)
        blocks = run.blocks()
        scales = factors.block_scales(blocks)
        self._factors, self._offsets = staging.factors_of(scales), blocks.offsets
        is_unusual = factors.unusual_blocks(blocks, packed)
        if (zero_points := blocks.zero_points) is not None:
            self._zero_points = factors.times_power(zero_points, decoded_unit / unit)
        elif is_unusual.uniform is None and self._offsets is None:
            # A look at the scales alone is quicker, and nearly always enough.
            is_outside = or_(*factors.unusual_scales(scales, scheme.scale, unit))
            is_unusual = rarely(is_outside, is_unusual, is_unusual.like(0))
        self.is_unusual |= is_unusual

    def _blocks(self, position: int) -> tuple[int, ...]:
        return tuple(column // self._shared_columns for column in self._vectors[position].columns)

    @property
    def groups(self) -> list[list[int]]:
        """The positions, gathered where their vectors have the same factors."""
        groups = defaultdict(list)
        for position in range(len(self._vectors)):
            groups[self._blocks(position)].append(position)
        return list(groups.values())

    def in_units(self, position: int) -> Value:
        values = self._vectors[position].values
        return values if self._zero_points is None else values - shuffle([self._zero_points], self._blocks(position))

    def factors(self, position: int) -> Value | None:
        """None if the scale is left until the sum is known."""
        if self._factors is None:
            return None
        if not self._staging.has_table:
            return shuffle([self._factors], self._blocks(position))
        stretches = [(block, len(list(lanes))) for block, lanes in itertools.groupby(self._blocks(position))]
        return concatenate([self._looked_up(block).repeat(lanes) for block, lanes in stretches])

    def _looked_up(self, block: int) -> Value:
        run = self._run
        one_block = run._replace(column=run.column + block * self._shared_columns, length=self._shared_columns)
        return self._staging.look_up_factor(one_block.block_codes(run.product.block_parts[0]))

    @property
    def has_offsets(self) -> bool:
        return self._offsets is not None

    def scaled(self, position: int, multiply_add: bool) -> Value:
        """An offset joins each weight. Added to a whole sum, it could cancel against the rest and leave only noise."""
        counts, factor = self.in_units(position), self.factors(position)
        if factor is None or self._offsets is None:
            return counts if factor is None else counts * factor
        offsets = shuffle([self._offsets], self._blocks(position))
        # `dequantize` rounds the product first, which makes no difference unless the scale is a float32.
        is_exact = self._run.product.scheme.scale != FLOAT32
        return counts.multiply_add(factor, offsets) if multiply_add and is_exact else counts * factor + offsets
