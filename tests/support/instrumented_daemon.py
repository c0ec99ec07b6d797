"""`python -m tests.support.instrumented_daemon PACKAGE GATES ...`: a real daemon that a test can pause or crash.

STEP is one of `GATED_STEPS`, which run in the daemon's worker process. While the file GATES/STEP exists, the step
repeats its latest progress event and creates GATES/STEP.reached. While GATES/STEP.crash exists, the step raises.
The coordinator also appends every decrypted HTTP request to GATES/wire.
"""

import importlib
import sys
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

from attune.progress import ProgressEvent
from attune.service import worker_process

GATED_STEPS = ("adapt_at_site", "refit_on_source", "assemble_site_model")


def install_gate(module, gate_directory, step):
    original = getattr(module, step)

    def run_gated_step(*arguments, **keywords):
        *inputs, runtime = arguments
        progress = runtime.progress

        def report_progress(event):
            progress(event)
            if (gate_directory / f"{step}.crash").exists():
                raise RuntimeError(f"Cannot use {arguments[1].scans[0]}")
            while (gate_directory / step).exists():
                (gate_directory / f"{step}.reached").touch()
                time.sleep(0.1)
                progress(event)

        if step == "adapt_at_site":  # A private step 2 may report no progress of its own.
            report_progress(ProgressEvent("adapt", 0, 1))
        return original(*inputs, replace(runtime, progress=report_progress), **keywords)

    setattr(module, step, run_gated_step)


def initialize_worker(gate_directory, initializer):
    initializer()
    for step in GATED_STEPS:
        install_gate(importlib.import_module("attune.workflows.adapt"), gate_directory, step)


def record_gateway_requests(gate_directory):
    from starlette.requests import Request

    original = Request.stream

    async def stream_and_record(request):
        chunks = [repr((request.url, request.headers)).encode()]
        try:
            async for chunk in original(request):
                chunks.append(chunk)
                yield chunk
        finally:
            with (gate_directory / "wire").open("ab") as file:
                file.write(b"".join(chunks))

    Request.stream = stream_and_record


if __name__ == "__main__":
    # Imported by name because the worker cannot unpickle a function of `__main__`.
    from tests.support import instrumented_daemon

    package, gate_directory = sys.argv.pop(1), Path(sys.argv.pop(1))
    original_init = worker_process.WorkerProcess.__init__

    def init_with_gates(worker, initializer=worker_process.preload_modules):
        original_init(worker, partial(instrumented_daemon.initialize_worker, gate_directory, initializer))

    worker_process.WorkerProcess.__init__ = init_with_gates
    if package == "attune_server":
        record_gateway_requests(gate_directory)
    importlib.import_module(f"{package}.cli").main()
