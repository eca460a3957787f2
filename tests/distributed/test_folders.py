from pathlib import Path

import pytest

from tests.distributed import folder_scenarios
from tests.distributed.launching import Launch


@pytest.mark.further
def test_all_ranks_follow_a_run_to_its_new_folder(engine, tmp_path_factory):
    result = Launch(tmp_path_factory, folder_scenarios, engine)
    whole, troubled, resumed = map(result, ("whole", "troubled", "resumed"))
    assert whole["weights_sha256"] == troubled["weights_sha256"] == resumed["weights_sha256"]
    assert Path(troubled["run_dir"]).name.startswith("run-continued-")
    assert "It was made anew" in "".join(troubled["warnings"])
    assert Path(troubled["run_dir"], "checkpoints/step-00000120.pt").exists()
