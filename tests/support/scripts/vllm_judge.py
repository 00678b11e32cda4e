"""Load exports with vLLM's own config reader, kernel choice and weight loaders, and no GPU.

    python vllm_judge.py CAPABILITY

vLLM must be on the path. It is told of a GPU that is not there, builds each rank's part of each
model on the CPU, and stops before it would repack the weights for its kernels. It is asked for a
folder and a number of ranks, and answers with an error or with what was loaded.
"""

import functools
import inspect
import re
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
from judging import StandIn, contents, isolate, serve
from transformers import PreTrainedConfig

# Compiled, or needed only to serve.
ABSENT = (
    "vllm._C_stable_libtorch",
    "vllm.vllm_flash_attn",
    "vllm.compilation.backends",
    "humming",
    "deep_gemm",
    "cutlass",
    "quack",
    "xgrammar",
    "cv2",
    "torchvision",
    "mistral_common",
)
KEYS_READ = set()


def watch_configs():
    read = PreTrainedConfig.__getattribute__

    def watched(config, key):
        if sys._getframe(1).f_globals.get("__name__", "").startswith("vllm."):
            KEYS_READ.add(key)
        return read(config, key)

    PreTrainedConfig.__getattribute__ = watched


@functools.cache
def words_beside(kind):
    return set(re.findall(r"\w+", Path(inspect.getfile(kind)).read_text("utf-8")))


def known_keys(model):
    """Those read so far, and any that the model's code names, since `forward` may read more."""
    kinds = {kind for module in model.modules() for kind in type(module).__mro__}
    own = [words_beside(kind) for kind in kinds if ".models." in kind.__module__]
    return sorted(KEYS_READ.union(*own))


def answering(value):
    return classmethod(lambda *args, **kwargs: value)


def pretend_gpu(capability):
    import vllm.platforms
    from vllm.platforms.cuda import NonNvmlCudaPlatform
    from vllm.platforms.interface import DeviceCapability

    class Pretended(NonNvmlCudaPlatform):
        device_type = "cpu"
        get_device_capability = answering(DeviceCapability(*divmod(capability, 10)))
        get_device_name = answering("GPU")
        get_device_total_memory = answering(2**36)
        device_count = answering(8)
        num_compute_units = answering(64)
        is_pin_memory_available = answering(False)

        @classmethod
        def get_attn_backend_cls(cls, selected_backend, attn_selector_config, **kwargs):
            if attn_selector_config.use_sparse:  # its kernels need a later GPU, and hold no weights
                return f"{flashmla_sparse.__name__}.FlashMLASparseBackend"
            return super().get_attn_backend_cls(selected_backend, attn_selector_config, **kwargs)

    vllm.platforms._current_platform = Pretended()
    torch.cuda.Stream = torch.cuda.Event = mock.Mock
    # What the compiled library would answer.
    torch.ops._C.cutlass_scaled_mm_supports_fp8 = lambda own: own >= 89
    torch.ops._C.cutlass_scaled_mm_supports_block_fp8 = lambda own: own >= 90
    torch.ops._C.cutlass_scaled_mm_supports_fp4 = lambda own: own >= 100
    from vllm.model_executor.layers import activation
    from vllm.model_executor.models import registry
    from vllm.v1.attention.backends.mla import flashmla_sparse

    registry._run_in_subprocess = lambda call: call()
    attention = StandIn(use_shardq=False, dcp_world_size=1, supports_dense_mha_prefill=False)
    flashmla_sparse.FlashMLASparseImpl = StandIn(return_value=attention)
    vllm.config.model.processor_has_attr = lambda *args, **kwargs: False  # some need torchvision
    for name in re.findall(r"torch\.ops\._C\.(\w+)", inspect.getsource(activation)):
        setattr(torch.ops._C, name, None)


def track_by_parameter():
    """A router or a shared expert has two names, and vLLM's check may look for the other one."""
    from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

    track = DefaultModelLoader.track_weights_loading

    def by_parameter(loader, model, loaded, **kwargs):
        if loaded is not None:
            named = dict(model.named_parameters(remove_duplicate=False))
            filled = {id(named[name]) for name in loaded if name in named}
            loaded = {*loaded, *(name for name, own in named.items() if id(own) in filled)}
        track(loader, model, loaded, **kwargs)

    DefaultModelLoader.track_weights_loading = by_parameter


def pretend_rank(rank, ranks):
    from vllm.distributed import parallel_state

    def group(rank, size):
        ends = {"is_first_rank": rank == 0, "is_last_rank": rank == size - 1}
        place = {"rank": rank, "rank_in_group": rank, "local_rank": rank, "world_size": size}
        processes = mock.Mock(size=lambda: size, rank=lambda: rank)
        return SimpleNamespace(**ends, **place, device_group=processes, cpu_group=processes)

    for name in ("_WORLD", "_TP", "_EP", "_ETP"):
        setattr(parallel_state, name, group(rank, ranks))
    for name in ("_PP", "_DP", "_DCP", "_PCP"):
        setattr(parallel_state, name, group(0, 1))


def load_rank(folder, ranks, drafts):
    """The loader refuses a tensor that has no place, and a parameter that gets no tensor."""
    from vllm import config as settings
    from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.platforms import current_platform
    from vllm.utils.torch_utils import set_default_torch_dtype

    dtype = current_platform.supported_dtypes[0]
    own = settings.ModelConfig(folder, dtype=dtype, enforce_eager=True, skip_tokenizer_init=True)
    parallel = settings.ParallelConfig(
        tensor_parallel_size=ranks, distributed_executor_backend="mp"
    )
    drafting = None
    if drafts:
        targets = {"target_model_config": own, "target_parallel_config": parallel}
        drafting = settings.SpeculativeConfig(method="mtp", num_speculative_tokens=1, **targets)
    config = settings.VllmConfig(
        model_config=own,
        parallel_config=parallel,
        speculative_config=drafting,
        device_config=settings.DeviceConfig("cpu"),
        load_config=settings.LoadConfig(model_loader_extra_config={"enable_weights_track": True}),
    )
    with settings.set_current_vllm_config(config), set_default_torch_dtype(dtype):
        model = initialize_model(config)
        for module in model.modules():
            # Weight-only NVFP4 experts get these places too, and Marlin discards them unread.
            if getattr(getattr(module, "quant_method", None), "use_a16", False):
                for name in ("w13_input_global_scale", "w2_input_global_scale"):
                    module._parameters.pop(name, None)
        DefaultModelLoader(config.load_config).load_weights(model, config.model_config)
        if drafting:
            head = initialize_model(config, model_config=drafting.draft_model_config)
            DefaultModelLoader(settings.LoadConfig()).load_weights(
                head, drafting.draft_model_config
            )
            model.add_module("head_that_drafts", head)
    return model


def load(folder, ranks, drafts=False):
    """The kernels that were chosen, and the sum of the bytes of all packed codes.

    vLLM would only warn of fused layers whose global scales differ, and then compute wrongly.
    """
    kernels, codes = set(), 0
    KEYS_READ.clear()
    for rank in range(ranks):
        pretend_rank(rank, ranks)
        model = load_rank(folder, ranks, drafts)
        for module in model.modules():
            scheme = getattr(module, "scheme", None) or getattr(module, "quant_method", None)
            for holder in ("kernel", "linear_kernel", "fp8_linear", "experts_cls"):
                if kernel := getattr(scheme, holder, None):
                    kernels.add(getattr(kernel, "__name__", type(kernel).__name__))
        codes += contents(model)["codes"]
        for name, parameter in model.named_parameters():
            if name.endswith("weight_global_scale") and "w2_" not in name:
                assert parameter.eq(parameter[..., :1]).all(), f"{name} is not shared"
    return contents(model) | {"kernels": sorted(kernels), "codes": codes, "keys": known_keys(model)}


if __name__ == "__main__":
    answers = isolate(ABSENT)
    pretend_gpu(round(10 * float(sys.argv[1])))
    watch_configs()
    track_by_parameter()
    serve(load, answers)
