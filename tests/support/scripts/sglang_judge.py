"""Load exports with SGLang's own config reader, models and weight loaders, and no GPU.

    python sglang_judge.py CAPABILITY

It works as vllm_judge.py does, on one rank. SGLang's loaders pass over a tensor that has no place,
so every parameter is marked first, and a mark that outlasts the loading is an error.
"""

import sys
from types import SimpleNamespace
from unittest import mock

import torch
import torch._inductor.compile_fx  # before Triton's stand-in, which it would take for Triton
from judging import contents, isolate, serve

# Compiled, or needed only to serve.
ABSENT = """triton sgl_kernel flashinfer deep_gemm tvm_ffi cuda cutlass tilelang xgrammar
torchvision torchaudio torchcodec cv2 IPython meteorjson pynvml xxhash zstandard mistral_common timm
soundfile flash_mla helion humming quack jsonschema jsonschema_specifications referencing
interegular outlines easydict"""


def pretend_gpu(capability):
    from sglang.srt.utils import device

    torch.cuda.get_device_capability = lambda *args: capability
    torch.cuda.get_device_name = lambda *args: "GPU"
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.Stream = torch.cuda.Event = mock.Mock
    answers = {"is_cuda": True, "get_device_capability": capability, "get_device": "cpu"}
    for name, answer in answers.items():
        probe = getattr(device, name)
        for module in list(sys.modules.values()):  # some have imported it already
            if vars(module).get(name) is probe:
                setattr(module, name, lambda *args, answer=answer, **kwargs: answer)


def pretend_server():
    import xgrammar

    xgrammar.StructuralTag = dict  # pydantic needs a real type
    from sglang.srt import runtime_context

    runtime_context.get_context().override_server_args(device="cpu").install()
    from sglang.srt.layers.rotary_embedding import factory

    factory.get_rope_cpu = lambda *args: factory.get_rope(*args[:-1])  # the last is the device
    ends = {"is_first_rank": True, "is_last_rank": True}
    processes = mock.Mock(size=lambda: 1, rank=lambda: 0)
    group = SimpleNamespace(**ends, rank=0, rank_in_group=0, world_size=1, device_group=processes)
    fields = runtime_context._parallel_fields()
    runtime_context.get_parallel().override_permanently(
        **{name: 0 for name in fields if name.endswith("_rank")},
        **{name: group for name in fields if name.endswith("_group")},
    )


def load(folder, ranks):
    from sglang.srt.configs.device_config import DeviceConfig
    from sglang.srt.configs.load_config import LoadConfig
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.model_loader import loader
    from sglang.srt.runtime_context import get_model

    assert ranks == 1
    config, stock = (
        ModelConfig(folder, trust_remote_code=False),
        loader.DefaultModelLoader(LoadConfig()),
    )
    shared = loader.resolve_model_shared_experts(config, stock.load_config)
    with get_model().override(shared_experts=shared), torch.no_grad():
        model = stock.construct_model(model_config=config, device_config=DeviceConfig("cpu"))
        parameters = dict(model.named_parameters())
        for name, parameter in parameters.items():
            if name.endswith("weight_packed"):
                parameter.zero_()
            elif parameter.is_floating_point() and name.endswith(("weight", "weight_scale")):
                parameter.fill_(torch.nan)
        model.load_weights(stock._get_all_weights(config, model))
    marked = [k for k, own in model.named_parameters() if own.numel() and own.float().isnan().all()]
    assert not marked, f"not loaded: {marked[:3]}"
    return contents(model) | {"fuses_shared": shared.num_fused_shared_experts > 0}


if __name__ == "__main__":
    answers = isolate(ABSENT.split())
    pretend_gpu(divmod(round(10 * float(sys.argv[1])), 10))
    pretend_server()
    serve(load, answers)
