"""Accelerate's config file and flags, as glaunch's settings and the variables that `accelerate launch` sets."""

import os
from collections.abc import Mapping
from typing import Any

from glaunch.config import values
from glaunch.config.layer import Layer, SourcedValue
from glaunch.encoding import read_text
from glaunch.errors import UsageError

Config = dict[str, Any]

_SECTIONS = {
    "fsdp_config": "fsdp_",
    "fp8_config": "fp8_",
    "dynamo_config": "dynamo_",
    "parallelism_config": "parallelism_config_",
    "deepspeed_config": "",
}
_UNSUPPORTED = ("MEGATRON_LM", "XLA", "TPU")
_KINDS = {"use_deepspeed": "DEEPSPEED", "use_fsdp": "FSDP", "multi_gpu": "MULTI_GPU", "cpu": "MULTI_CPU"}
# Each table has a key's default. None leaves its variable out.
_DYNAMO = {"mode": "default", "use_fullgraph": False, "use_dynamic": None, "use_regional_compilation": False}
_FSDP = {
    "version": 1,
    "sharding_strategy": "FULL_SHARD",
    "min_num_params": 100_000_000,
    **dict.fromkeys(("auto_wrap_policy", "backward_prefetch", "state_dict_type", "ignored_modules")),
}
_FSDP_SWITCHES = {
    **dict.fromkeys(
        ("reshard_after_forward", "use_orig_params", "cpu_ram_efficient_loading", "sync_module_states"), True
    ),
    **dict.fromkeys(
        (
            "offload_params",
            "forward_prefetch",
            "activation_checkpointing",
            "activation_checkpointing_offload",
        ),
        False,
    ),
}
_FP8 = {
    "use_autocast_during_eval": False,
    "margin": 0,
    "interval": 1,
    "format": "HYBRID",
    "amax_history_len": 1024,
    "amax_compute_algo": "most_recent",
    "enable_fsdp_float8_all_gather": 1,
    "pad_inner_dim": 1,
}
_PARALLELISM = {
    **dict.fromkeys(("dp_replicate_size", "dp_shard_size", "tp_size", "cp_size", "sp_size"), 1),
    "cp_backend": "torch",
    "sp_backend": "deepspeed",
}
_SEQUENCES = {"sp_seq_length": "None", "sp_seq_length_is_variable": True, "sp_attn_implementation": "sdpa"}
_DEEPSPEED = {
    "zero_stage": "DEEPSPEED_ZERO_STAGE",
    "gradient_accumulation_steps": "GRADIENT_ACCUMULATION_STEPS",
    "gradient_clipping": "GRADIENT_CLIPPING",
    "offload_optimizer_device": "DEEPSPEED_OFFLOAD_OPTIMIZER_DEVICE",
    "offload_param_device": "DEEPSPEED_OFFLOAD_PARAM_DEVICE",
    "zero3_init_flag": "DEEPSPEED_ZERO3_INIT",
    "zero3_save_16bit_model": "DEEPSPEED_ZERO3_SAVE_16BIT_MODEL",
}
_DEEPSPEED_NAMES = {
    "deepspeed_config_file": "DEEPSPEED_CONFIG_FILE",
    "deepspeed_moe_layer_cls_names": "DEEPSPEED_MOE_LAYER_CLS_NAMES",
}


def accelerate_layer(path: str | None, flags: Mapping[str, object]) -> Layer:
    """`flags` are those of `accelerate launch`, by their keys in the file."""
    source = path or "Accelerate's flags"
    written = _read(path) if path else {}
    config = _flattened(written, source) | {key: value for key, value in flags.items() if key not in _KINDS}
    kind = next(
        (_KINDS[key] for key in flags if key in _KINDS), str(config.get("distributed_type") or "NO").upper()
    )
    if kind in _UNSUPPORTED or config.get("compute_environment") == "AMAZON_SAGEMAKER":
        raise UsageError(
            f"{source}: glaunch cannot launch Megatron-LM, TPU or SageMaker configs. Use accelerate launch."
        )
    layer = Layer()
    for key, value in _settings(config, kind, source).items():
        layer.add(SourcedValue(value, key, source, find_line=lambda: None))
    variables = _variables(config, kind, source)
    if kind == "DEEPSPEED":
        fields = [*(written.get("deepspeed_config") or ())]
        fields += ["mixed_precision"] * bool(
            written.get("mixed_precision") is not None and "mixed_precision" not in flags
        )
        variables["ACCELERATE_CONFIG_DS_FIELDS"] = ",".join(fields).lower()
    for name, value in variables.items():
        if value is not None:
            layer.add_variable(SourcedValue(str(value), name, source))
    return layer


def _read(path: str) -> Config:
    import yaml

    try:
        config = yaml.safe_load(read_text(path, "Accelerate config"))
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f"{path}, line {mark.line + 1}" if mark else path
        raise UsageError(
            f"{where}: not valid YAML. Mend it, or write it anew with accelerate config."
        ) from None
    if not (
        isinstance(config, dict) and {"distributed_type", "num_processes", "mixed_precision"} & config.keys()
    ):
        raise UsageError(
            f"{path} is no config of Accelerate's: it has no distributed_type. Run accelerate config."
        )
    return config


def _flattened(config: Config, source: str) -> Config:
    # Accelerate heeds this one only as a flag.
    flat = {key: value for key, value in config.items() if key != "enable_cpu_affinity"}
    for section, prefix in _SECTIONS.items():
        if not isinstance(table := config.get(section) or {}, dict):
            raise UsageError(f"{source}: {section} must hold keys and values. Indent them under it.")
        flat |= {prefix + str(key).removeprefix(prefix): value for key, value in table.items()}
    return flat


def _settings(config: Config, kind: str, source: str) -> Config:
    def count(key: str, default: int) -> int:
        given = SourcedValue(config.get(key) or default, key, source, find_line=lambda: None)
        return given.read(values.between(-1, 2**31))

    machines, processes = count("num_machines", 1), count("num_processes", -1)
    settings: Config = {}
    if processes > 0 and (processes % machines or machines < 1):
        raise UsageError(
            f"{source}: {processes} processes do not divide among {machines} machines. Change one of them."
        )
    if kind == "NO" and "distributed_type" in config:
        settings["nproc_per_node"] = 1  # Accelerate then ignores the number.
    elif kind != "MULTI_CPU" or processes > 0:
        settings["nproc_per_node"] = (
            processes // machines if processes > 0 else "gpu" if kind != "NO" else None
        )
    if machines > 1:
        settings |= {"nnodes": machines, "master_addr": config.get("main_process_ip")}
        settings |= {
            "node_rank": count("machine_rank", 0) or None,
            "rdzv_backend": config.get("rdzv_backend"),
        }
    settings["master_port"] = count("main_process_port", 0) or None
    return {key: value for key, value in settings.items() if value not in (None, "", "static")}


def _variables(config: Config, kind: str, source: str) -> Config:
    # In YAML, a bare `no` is false.
    precision = str(config.get("mixed_precision") or "no").lower()
    SourcedValue(precision, "mixed_precision", source, find_line=lambda: None).read(
        values.choice("no", "fp16", "bf16", "fp8")
    )
    found: Config = {"ACCELERATE_MIXED_PRECISION": precision}
    if (devices := config.get("gpu_ids")) not in (None, "all"):
        name = "ASCEND_RT_VISIBLE_DEVICES" if kind == "MULTI_NPU" else "CUDA_VISIBLE_DEVICES"
        found[name] = ",".join(map(str, devices)) if isinstance(devices, list) else devices
    found["ACCELERATE_DEBUG_MODE"] = "true" if config.get("debug") else None
    found["ACCELERATE_CPU_AFFINITY"] = "1" if config.get("enable_cpu_affinity") else None
    found["OMP_NUM_THREADS"] = config.get("num_cpu_threads_per_process")
    if kind in ("NO", "MULTI_CPU"):
        found["ACCELERATE_USE_CPU"] = bool(config.get("use_cpu")) or kind == "MULTI_CPU"
    if precision == "fp8":
        found |= _fp8(config)
    if kind == "DEEPSPEED":
        found |= _deepspeed(config)
    else:
        found["ACCELERATE_DYNAMO_BACKEND"] = str(config.get("dynamo_backend") or "no").upper()
        found |= _section(config, "dynamo_", _DYNAMO, "ACCELERATE_DYNAMO_")
    if kind == "FSDP":
        found |= _fsdp(config)
    if config.get("parallelism_config") and kind not in ("NO", "MULTI_CPU"):
        found |= _parallelism(config)
    return found


def _section(config: Config, prefix: str, defaults: Mapping[str, object], start: str) -> Config:
    return {start + key.upper(): config.get(prefix + key, default) for key, default in defaults.items()}


def _fsdp(config: Config) -> Config:
    switches = {
        name: str(value).lower() for name, value in _section(config, "fsdp_", _FSDP_SWITCHES, "FSDP_").items()
    }
    wrapped = {"FSDP_TRANSFORMER_CLS_TO_WRAP": config.get("fsdp_transformer_layer_cls_to_wrap")}
    return {"ACCELERATE_USE_FSDP": "true", **_section(config, "fsdp_", _FSDP, "FSDP_"), **switches, **wrapped}


def _fp8(config: Config) -> Config:
    own = {key[4:]: None for key in config if str(key).startswith("fp8_")}
    found = _section(config, "fp8_", own | _FP8, "ACCELERATE_FP8_")
    found.pop("ACCELERATE_FP8_CONFIG", None)
    overrides = found.pop("ACCELERATE_FP8_OVERRIDE_LINEAR_PRECISION", None)
    names = (f"ACCELERATE_FP8_OVERRIDE_{part}" for part in ("FPROP", "DGRAD", "WGRAD"))
    return found | dict(zip(names, overrides if isinstance(overrides, list) else [False] * 3, strict=False))


def _deepspeed(config: Config) -> Config:
    found = {
        f"ACCELERATE_{name}": str(config[key]).lower()
        for key, name in _DEEPSPEED.items()
        if config.get(key) is not None
    }
    found |= {f"ACCELERATE_{name}": config[key] for key, name in _DEEPSPEED_NAMES.items() if key in config}
    paths = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), os.curdir]))
    return {**found, "ACCELERATE_USE_DEEPSPEED": "true", "PYTHONPATH": paths}


def _parallelism(config: Config) -> Config:
    prefix, defaults = "parallelism_config_", dict[str, object](_PARALLELISM)
    if config.get(f"{prefix}cp_size", 1) != 1:
        defaults["cp_comm_strategy"] = "allgather"
    if config.get(f"{prefix}sp_size", 1) != 1:
        defaults |= _SEQUENCES
    return {"ACCELERATE_USE_PARALLELISM_CONFIG": "true", **_section(config, prefix, defaults, prefix.upper())}
