"""A sweep on a real Slurm. Optional: as root, `CON2EM_SLURM=1 pytest tests/test_slurm.py`."""

import json
import os
import subprocess

import pytest

from con2em_jax.storage import records
from tests import slurm, toys


@pytest.mark.skipif(not os.environ.get("CON2EM_SLURM"), reason="CON2EM_SLURM=1 starts a one-node Slurm")
def test_arrays_respect_the_limit_and_survive_preemption_and_the_time_limit(photos, tmp_path):
    long = {"methods": "erm", "trials": 1, "label": "long", "settings": {"train.steps": 3000, "train.eval_every": 300}}
    short = {"methods": "erm", "trials": 2, "protocol": "budget", "grid": {"train.learning_rate": (1e-6, 0.1)}}
    file, folder = toys.write_sweep(tmp_path / "s.py", photos, long, short), tmp_path / "my sweep"
    run = folder / "folder/erm-long/south/trial0-draw00"
    arguments = ["sweep", file, f"--workdir={folder}", "--slurm", "--gpus=0", "--cpus=1", "--json"]

    with slurm.cluster() as env:

        def ask(*command):
            return subprocess.run(command, env=os.environ | env, cwd=tmp_path, check=True, capture_output=True).stdout

        def stops():
            return (run / "job.log").read_text().count("Stopped and saved")

        assert "nvalid partition" in toys.con2em(*arguments, "--partition=nowhere", env=env, status=2).stderr
        arguments += ["--partition=low", "--account=lab", "--time=1:00:00"]
        detached = toys.con2em(*arguments, "--detach", env=env)
        assert "Submitted 2 jobs" in detached.stderr and "Submitted 1 job " in detached.stderr
        assert set(ask("squeue", "--noheader", "--format=%P %a %l").splitlines()) == {b"low lab 1:00:00"}

        with toys.started(arguments, script=toys.CON2EM, env=env) as process:
            assert toys.wait_until(lambda: records.read(run), process)
            ask("sbatch", "--partition=high", "--wrap=true")
            assert toys.wait_until(lambda: stops() == 1, process)
            reached = len(records.read(run))
            assert toys.wait_until(lambda: len(records.read(run)) > reached + 1, process, timeout=400)
            ask("scancel", "--signal=USR2", ask("squeue", "--noheader", "--states=R", "--format=%i").strip())
            result = toys.ended(process, timeout=600)

    assert result.returncode == 0, result.stderr
    assert result.stderr.count("Submitted") == 1  # the winner's repeat, and nothing that was queued already
    assert json.loads(result.stdout)["done"] == 4 and stops() == 2
    assert [record["step"] for record in records.read(run)] == list(range(300, 3001, 300))
