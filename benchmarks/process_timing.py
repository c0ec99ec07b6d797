"""Measure the wall time and peak memory of a new Python process."""

import json
import os
import subprocess
import sys
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import psutil

from attune.utils.parallel import get_core_count


@dataclass(frozen=True)
class ProcessResult:
    seconds: float
    # Peak anonymous resident memory of the process and its children. It excludes the page cache.
    peak_megabytes: float
    output: str

    def parse_output(self) -> Any:
        return json.loads(self.output)


def run_python(*arguments: object, **environment: object) -> ProcessResult:
    """Run the interpreter with `arguments` and extra `environment` variables, and wait for it to exit."""
    start_time, peak_bytes, has_exited = time.perf_counter(), 0, threading.Event()
    process = psutil.Popen(
        [sys.executable, *map(str, arguments)],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        env=os.environ | {name: str(value) for name, value in environment.items()},
    )

    def poll_memory() -> None:
        nonlocal peak_bytes
        while not has_exited.wait(0.25):
            with suppress(psutil.NoSuchProcess):
                usages = [member.memory_info() for member in (process, *process.children(recursive=True))]
                peak_bytes = max(peak_bytes, sum(usage.rss - usage.shared for usage in usages))

    threading.Thread(target=poll_memory).start()
    try:
        stdout, stderr = process.communicate()
    finally:
        has_exited.set()
    if process.returncode:
        raise RuntimeError(stderr)
    return ProcessResult(time.perf_counter() - start_time, peak_bytes / 1e6, stdout)


def describe_processor() -> str:
    """Return the core count, the widest vector instructions that torch uses, and the GPU if there is one."""
    import torch

    bfloat16 = " with BF16" if torch.cpu._is_avx512_bf16_supported() else ""
    gpu = f", {torch.cuda.get_device_name()}" if torch.cuda.is_available() else ""
    return f"{get_core_count()} cores, {torch.backends.cpu.get_cpu_capability()}{bfloat16}{gpu}"
