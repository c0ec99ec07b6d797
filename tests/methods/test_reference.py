import subprocess
import sys

_FIT_SCRIPT = """
import sys, numpy as np
from dataclasses import replace
from attune import Recipe
from attune.methods.harmonization.reference_model import ReferenceModel
from attune.training.tuning import tune_process
from tests.support.factories import CPU, TASKS, make_random_samples

tune_process()
recipe, scan_count = Recipe(voxel_size=2), int(sys.argv[1])
volumes = np.zeros((2, *recipe.shape), np.float16)
volumes[:, 20:80, 20:90, 20:80] = np.random.default_rng(0).uniform(0.5, 1, (2, 60, 70, 60))
samples = replace(make_random_samples(scan_count), inputs=volumes, rows=np.arange(scan_count) % 2)
ReferenceModel(recipe, 3, TASKS).fit(samples, list(map(str, range(scan_count))), CPU)
# ru_maxrss would start at the parent process's peak.
print(int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) // 1024)
"""


def measure_peak_megabytes(scan_count):
    return int(subprocess.check_output([sys.executable, "-c", _FIT_SCRIPT, str(scan_count)]))


def test_reference_fit_peak_memory_is_bounded():
    """Retaining a small tensor from each batch would fragment the heap by 4 MB for each batch."""
    assert measure_peak_megabytes(200) - measure_peak_megabytes(20) < 150
