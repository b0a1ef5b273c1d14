"""A model of how vLLM and SGLang look a layer up in a compressed-tensors config, from a reading of their sources."""

import re

FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}


def matches(name, pattern):
    return bool(re.match(pattern[3:], name)) if pattern.startswith("re:") else pattern == name


def is_ignored(config, name):
    return any(matches(name, pattern) for pattern in config["ignore"])


def weights_of(config, name, engine):
    """The `weights` that the engine gives its layer of this name, or None if it builds the layer unquantized."""
    parent, _, last = name.rpartition(".")
    shards = [f"{parent}.{shard}" for shard in FUSED.get(last, (last,))]
    ignored = {is_ignored(config, shard) for shard in shards}
    assert len(ignored) == 1, f"only part of {name} is ignored"
    if ignored.pop() or is_ignored(config, name):
        return None
    targets = [(target, group["weights"]) for group in config["config_groups"].values() for target in group["targets"]]
    by_name = [weights for target, weights in targets if matches(name, target)]
    by_shards = [weights for target, weights in targets if all(matches(shard, target) for shard in shards)]
    by_class = [weights for target, weights in targets if target == "Linear"]
    # SGLang tries the class before the shards, so `Linear` takes a fused layer that is not named itself.
    return [*by_name, *by_shards, *by_class][0] if engine == "vllm" else [*by_name, *by_class, *by_shards][0]


def expert_weights_of(config, module, engine, names=("gate_proj", "up_proj", "down_proj")):
    """Engines ask about expert 0 alone, whatever the checkpoint holds."""
    first, *others = (weights_of(config, f"{module}.0.{name}", engine) for name in names)
    assert all(other == first for other in others), f"the experts of {module} disagree"
    return first
