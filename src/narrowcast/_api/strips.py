"""Cutting a weight into strips of rows, so that it need never be decoded whole."""

from collections.abc import Iterator

from narrowcast._api.quantized import Quantized, arrays_of, unchecked_quantized
from narrowcast._api.swizzle import unswizzled_arrays


def strips_of(weight: Quantized, height: int) -> Iterator[tuple[int, Quantized]]:
    """Views of at most `height` rows, each with the number of its first row."""
    scheme, (outputs, columns) = weight.scheme, weight.shape
    if outputs <= height:
        yield 0, weight
        return
    # Swizzled scales can be cut only after every 128 rows of blocks.
    plain = unchecked_quantized(scheme, weight.shape, unswizzled_arrays(weight))
    block_height = outputs if scheme.block is None or scheme.block[0] < 0 else scheme.block[0]
    band_height = max(1, height // block_height) * block_height
    for band_start in range(0, outputs, band_height):
        band = plain[band_start : band_start + band_height]
        # A band is taller than a strip only if it is one row of blocks. Its strips then share its scales.
        for start in range(0, band.shape[0], height):
            data = band.data[start : start + height]
            arrays = arrays_of(band) | {"data": data}
            yield band_start + start, unchecked_quantized(scheme, (len(data), columns), arrays)
