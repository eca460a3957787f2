import pytest
from torch.distributed.fsdp import FSDPModule

from tests.distributed import scenarios
from tests.distributed.launching import Launch


def skip_without_sharding():
    if not hasattr(FSDPModule, "reset_iter_state"):
        pytest.skip("This torch is too old for sharding.")


@pytest.fixture(scope="session", params=["ddp", "fsdp"])
def engine(request):
    if request.param == "fsdp":
        skip_without_sharding()
    return request.param


def launch_scenarios(factory, engine):
    def alone():
        scenarios.uneven(16, run_dir="alone", max_steps=12)

    return Launch(factory, scenarios, engine, before=alone)


@pytest.fixture(scope="session")
def result(tmp_path_factory, engine):
    return launch_scenarios(tmp_path_factory, engine)


@pytest.fixture(scope="session")
def sharded(tmp_path_factory):
    skip_without_sharding()
    return launch_scenarios(tmp_path_factory, "fsdp")
