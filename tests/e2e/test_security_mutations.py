"""Mutation tests: disable each security check in a copy of the source, and assert that a test then fails."""

import multiprocessing
import os
import shutil
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

import pytest

from tests.federation.guards import GUARDS as PROTOCOL_GUARDS
from tests.server.guards import GUARDS as COORDINATOR_GUARDS
from tests.site_client.guards import GUARDS as SITE_GUARDS
from tests.support.process_cluster import REPOSITORY_ROOT

GUARDS = (*PROTOCOL_GUARDS, *COORDINATOR_GUARDS, *SITE_GUARDS)
SOURCE_DIRECTORIES = {"attune": "shared", "attune_server": "server", "attune_site": "site_client"}

for_each_guard = pytest.mark.parametrize("guard", GUARDS, ids=lambda guard: guard.name)


def get_relative_path(module):
    return f"{SOURCE_DIRECTORIES[module.partition('.')[0]]}/{module.replace('.', '/')}.py"


@for_each_guard
def test_guard_refers_to_existing_source_and_tests(guard):
    path = REPOSITORY_ROOT / get_relative_path(guard.module)
    assert path.read_text().count(guard.original) == 1
    # A syntax error would fail the tests for the wrong reason.
    compile(path.read_text().replace(guard.original, guard.replacement), path, "exec")
    assert guard.tests
    for node_id in guard.tests:
        test_file, _, test_name = node_id.partition("[")[0].partition("::")
        assert f"def {test_name}" in (REPOSITORY_ROOT / test_file).read_text(), node_id


@pytest.fixture(scope="module")
def run_with_mutation(tmp_path_factory, study):
    """Yield a function that runs a guard's tests with its mutation, and returns the exit code and failure count.

    Each run is a fork of one process that has already imported torch. Daemons and worker processes find the
    mutated copy through PYTHONPATH.
    """
    copy_root, context = tmp_path_factory.mktemp("source"), multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch._dynamo", "hypothesis", "pandas", "scipy.ndimage", "SimpleITK"])
    report = copy_root / "report.xml"

    def run_tests(guard):
        relative_path = get_relative_path(guard.module)
        original_file, mutated_file = REPOSITORY_ROOT / relative_path, copy_root / relative_path
        options = ["-xq", "-m", "slow or not slow", f"--basetemp={copy_root}/tmp", f"--junitxml={report}"]
        node_ids = [f"{REPOSITORY_ROOT}/{node_id}" for node_id in guard.tests]
        mutated_file.write_text(original_file.read_text().replace(guard.original, guard.replacement))
        try:
            with ProcessPoolExecutor(1, context) as executor:
                exit_code = executor.submit(pytest.main, [*options, *node_ids]).result()
        finally:
            shutil.copy2(original_file, mutated_file)
        return exit_code, report.read_text().count("<failure")

    with pytest.MonkeyPatch.context() as patch:
        for name in SOURCE_DIRECTORIES.values():
            patch.syspath_prepend(shutil.copytree(REPOSITORY_ROOT / name, copy_root / name))
            patch.setenv("PYTHONPATH", str(copy_root / name), prepend=os.pathsep)
        patch.setenv("ATTUNE_TEST_STUDY", str(study.model.parent))
        yield run_tests


@pytest.mark.slow
@pytest.mark.parametrize(
    "guard", [PROTOCOL_GUARDS[0], COORDINATOR_GUARDS[0], SITE_GUARDS[0]], ids=lambda guard: guard.name
)
def test_guard_tests_pass_without_mutation(run_with_mutation, guard):
    assert run_with_mutation(replace(guard, replacement=guard.original)) == (pytest.ExitCode.OK, 0)


@pytest.mark.slow
@for_each_guard
def test_guard_tests_fail_with_mutation(run_with_mutation, guard):
    assert run_with_mutation(guard) == (pytest.ExitCode.TESTS_FAILED, 1)
