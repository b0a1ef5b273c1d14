"""A header whose inline assembly is replaced by the models in models.h."""

import re

from tests.export.tools import HERE

_NARROW = "(e4m3|e5m2|e3m2|e2m3|e2m1)"
MODELS = {
    r"v_cvt_off_f32_i4_sdwa %0, %1 src0_sel:BYTE_(\d)": r"model::v_cvt_off_f32_i4(\1, {})",
    r"v_cvt_off_f32_i4 %0, %1$": "model::v_cvt_off_f32_i4(0, {})",
    r"mov\.b32 %0, \{%1, %2\};": "model::join({})",
    r"prmt\.b32 %0, %1, %2, %3;": "model::permute({})",
    r"cvt\.f32\.f16 %0, %1;": "model::decode(model::f16, {})",
    r"cvt\.rn\.(b?f16)x2\.f32 %0, %1, %2;": r"model::from_floats(model::\1, false, {})",
    r"cvt\.rni\.sat\.s8\.f32 %0, %1;": "model::to_int8({})",
    rf"cvt\.rn\.satfinite\.{_NARROW}x2\.f32 (?:%0|pair), %1, %2;": r"model::from_floats(model::\1, true, {})",
    rf"{_NARROW}x2\.f32 low, %1, %2; \S+ high, %3, %4; mov\.b32 %0, .low, high": r"model::from_four(model::\1, {})",
    rf"cvt\.rn\.satfinite\.{_NARROW}x2\.f16x2 %0, %1;": r"model::from_halves(model::\1, {})",
    rf"cvt\.rn\.f16x2\.{_NARROW}x2 %0,": r"model::to_halves(model::\1, {})",
    r"cvt\.rp\.satfinite\.ue8m0x2\.f32 %0, %1, %2;": "model::to_exponents({})",
    r"cvt\.rn\.bf16x2\.ue8m0x2 %0, %1;": "model::from_exponents({})",
    r"add\.rn\.(b?f16)x2 %0, %1, %2;": r"model::pairwise('+', model::\1, {})",
    r"(?:mul|0x80008000; fma)\.rn\.(b?f16)x2 %0, %1, %2": r"model::pairwise('*', model::\1, {})",
    r"^fma\.rn\.(b?f16)x2 %0, %1, %2, %3;": r"model::fused(model::\1, {})",
    r"min\.u16x2 %0, %1, %2;": "model::extreme(false, {})",
    r"max\.u16x2 %0, %1, %2;": "model::extreme(true, {})",
}


def modelled(header):
    """Each asm statement as a call of its model, on the operands in the statement's own order."""

    def call(statement):
        text, operands = statement.groups()
        (model,) = (found.expand(model) for pattern, model in MODELS.items() if (found := re.search(pattern, text)))
        return "result = " + model.format(re.sub(r'"\w"', "", operands)) + ";"

    return f'#include "{HERE / "models.h"}"\n' + re.sub(r'asm\("(.*?)" : "=\w"\(result\) : (.*)\);', call, header)
