"""The list holds each family that vLLM loads, with what its and SGLang's own loaders ask."""

import pytest
from support import decoders, servers
from support.derivation import derive

from pipeline.targets.vllm.families import FAMILIES


@pytest.fixture(scope="module")
def judges(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    with servers.judge("vllm", home) as vllm, servers.judge("sglang", home) as sglang:
        yield vllm, sglang


@pytest.mark.slow
@pytest.mark.parametrize("name", decoders.CLASSES)
def test_the_entry_is_what_the_servers_ask(judges, tmp_path, name):
    family, errors = derive(name, tmp_path, *judges)
    assert family == FAMILIES.get(name), errors
