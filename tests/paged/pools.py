"""The groups of real and of random models, and how well they fill the units of a pool."""

from hypothesis import strategies as st

import kvcuda as kv

from .helpers import QWEN3_NEXT, state_specs


def model(*groups):
    return tuple(kv.CacheSpec(*shape, 16, "bfloat16", window=window) for *shape, window in groups)


MODELS = {
    "gpt-oss": model((12, 8, 64, None), (12, 8, 64, 128)),
    "Gemma 3": model((10, 16, 128, None), (52, 16, 128, 1024)),
    "Gemma 4": model((10, 4, 512, None), (50, 16, 256, 1024)),
    "Qwen3-Next": (*model((12, 2, 256, None)), QWEN3_NEXT),
    "Nemotron 3": (
        *model((6, 2, 128, None)),
        kv.StateSpec(23, {"conv": ((3, 6144), "bfloat16"), "ssm": ((64, 64, 128), "float32")}),
    ),
    "DeepSeek V3.2": (
        kv.CacheSpec(61, 1, 576, 16, "bfloat16", latent_dim=512),
        kv.CacheSpec(61, 1, 132, 16, "uint8", v_head_dim=0),
    ),
}


@st.composite
def groups(draw):
    paged = st.builds(
        kv.CacheSpec,
        st.integers(1, 5),
        st.integers(1, 3),
        st.sampled_from([3, 8, 64]),
        st.just(draw(st.sampled_from([1, 4, 16]))),
        st.sampled_from(["float32", "bfloat16", "uint8"]),
        v_head_dim=st.sampled_from([None, 0, 5]),
        window=st.sampled_from([None, None, 7]),
    )
    return draw(st.lists(paged | state_specs(), min_size=1, max_size=4))


def fills(units, specs):
    pairs = zip(units.blocks_per_unit, specs, strict=True)
    return [count * spec.block_bytes / units.unit_bytes for count, spec in pairs]
