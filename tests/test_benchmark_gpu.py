import pytest

from benchmarks.gpu._jobs import JOBS
from benchmarks.gpu._timing import Setting, timed
from benchmarks.race import Pace

pytestmark = pytest.mark.main_env


@pytest.mark.parametrize("name", ["tokens", "padded", "forget-mult"])
def test_a_job_for_the_gpu_also_runs_on_the_cpu(name, tmp_path):
    (job,) = (job for job in JOBS if job.name == name)
    setting = Setting("cpu", True, tmp_path, Pace(1, 0, 0))
    if job.write:
        job.write(setting)
    for side in (next(iter(job.ours.values())), job.peers[0][2]):
        assert next(timed(job, side, setting)).rate > 0
