import pytest

from shared.model.quantization.scheme import WHOLE, read_scheme
from splitserve.protocol.errors import StartupError

FP8 = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm", "zero_point": True}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": True, "sym": True}
W4 = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 32, "actorder": "static"}
W8 = {"type": "float", "num_bits": 8, "strategy": "channel", "group_size": None}


def compressed(*groups, **options):
    groups = {f"group_{index}": group for index, group in enumerate(groups)}
    base = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
    return base | {"config_groups": groups, "sparsity_config": {}, "transform_config": {}} | options


@pytest.mark.parametrize(
    ("options", "blocks"),
    [
        (FP8 | {"activation_scheme": "dynamic", "ignored_layers": ["lm_head"]}, {(128, 128)}),
        (AWQ | {"modules_to_not_convert": ["visual"]}, {(1, 128)}),
        (GPTQ | {"group_size": -1, "checkpoint_format": "gptq"}, {(1, WHOLE)}),
        (
            GPTQ | {"dynamic": {"-:.*attn.*": {}, "+:.*down.*": {"bits": 8, "group_size": 64}}},
            {(1, 128), (1, 64)},
        ),
        (compressed({"weights": W4}, kv_cache_scheme=W8), {(1, 32)}),
        (
            compressed(
                {"weights": W4, "format": "pack-quantized"},
                {"weights": W8, "format": "float-quantized"},
                format="mixed-precision",
            ),
            {(1, 32), (1, WHOLE)},
        ),
    ],
)
def test_configs_are_read_at_the_top_and_in_the_text_config(options, blocks):
    config = {"quantization_config": options}
    assert read_scheme(config) == read_scheme({"text_config": config})
    assert read_scheme(config)[:2] == (options["quant_method"], blocks)
    assert read_scheme({"quantization_config": None}) is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quant_method": "bitsandbytes"}, "quant_method to 'bitsandbytes'.*'awq' or 'gptq'"),
        ({"quant_method": "modelopt"}, "quant_method to 'modelopt'"),
        ({"bits": 4, "group_size": 64}, "quant_method to None"),
        (FP8 | {"fmt": "e5m2"}, "fmt to 'e5m2'"),
        (FP8 | {"weight_block_size": [128]}, "malformed"),
        (AWQ | {"version": "gemv"}, "version to 'gemv'"),
        (AWQ | {"zero_point": False}, "zero_point to False"),
        (AWQ | {"group_size": 0}, "malformed"),
        (GPTQ | {"bits": 3}, "bits to 3.*with 4 or 8"),
        (GPTQ | {"dynamic": {"+:.*": {"bits": 2}}}, "bits to 2"),
        (GPTQ | {"group_size": 12}, "group to 12.*multiple of 8"),
        (GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format to 'marlin'"),
        (compressed({"weights": W4}, format="nvfp4-pack-quantized"), "format to 'nvfp4"),
        (compressed({"weights": W4 | {"type": "float"}}), "num_bits to 4"),
        (compressed({"weights": W4 | {"strategy": "tensor_group"}}), "strategy to 'tensor_group'"),
        (compressed({"weights": W4}, transform_config={"config_groups": 1}), "transform_config"),
        (compressed(sparsity_config={"format": "sparse-24-bitmask"}), "format to 'sparse-24"),
        ("int4", "malformed"),
    ],
)
def test_any_other_scheme_is_refused_by_name(options, message):
    with pytest.raises(StartupError, match=message):
        read_scheme({"quantization_config": options})
