"""This module is the process that holds a model. It is run as a script, and ends when its standard input does.

It reads one line of JSON with the settings, and writes one line with its address once the model is loaded.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
from pathlib import Path

WINDOW = 16_384


def usable_cores() -> int:
    """Returns whole, fast cores within this process's quota: threads beyond those wait for each other."""
    count = os.cpu_count() or 1
    try:
        if sys.platform == "linux":
            allowed = os.sched_getaffinity(0)
            count = len(allowed)
            topology = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
            count = len({Path(topology.format(cpu)).read_bytes() for cpu in allowed})
            quota, period = Path("/sys/fs/cgroup/cpu.max").read_bytes().split()
            count = min(count, int(quota) // int(period))
        elif sys.platform == "darwin":
            count = int(subprocess.check_output(["/usr/sbin/sysctl", "-n", "hw.perflevel0.physicalcpu"]))
        elif count > 4:
            count //= 2
    except (OSError, ValueError, subprocess.CalledProcessError):
        pass  # no such limit here, so the count so far stands
    return max(count, 1)


def main() -> None:
    settings = json.loads(sys.stdin.buffer.readline())
    answer = os.fdopen(os.dup(1), "w", encoding="utf-8")
    os.dup2(2, 1)  # whatever the runtime prints belongs in the log
    sys.path[:] = settings["import_path"]
    import xllamacpp

    kinds = xllamacpp.ggml_backend_dev_type
    gpus = (kinds.GGML_BACKEND_DEVICE_TYPE_GPU, kinds.GGML_BACKEND_DEVICE_TYPE_IGPU)
    has_gpu = any(device["type"] in gpus for device in xllamacpp.get_device_info())
    params = xllamacpp.CommonParams()
    params.model.path = settings["model"]
    params.api_keys = [settings["key"]]
    params.hostnames = ["127.0.0.1"]
    params.ui = params.endpoint_slots = params.warmup = params.ctx_shift = False
    params.slot_save_path = settings["prefixes"]
    params.use_jinja = False
    params.chat_template = "chatml"  # never used, but a template that the runtime cannot parse stops it
    params.verbosity = 1  # errors only
    params.n_ctx = WINDOW
    params.n_parallel = 1
    params.cache_ram_mib = 1024  # prompts of other conversations, set aside while they take turns
    params.cpuparams.n_threads = params.cpuparams_batch.n_threads = usable_cores()
    params.fit_params = has_gpu  # as many layers on the GPU as fit
    if not has_gpu:
        # Progress is reported, and a cancel noticed, only between batches.
        params.n_batch = params.n_ubatch = 64
    server = xllamacpp.Server(params)
    print(server.listening_address, file=answer, flush=True)
    sys.stdin.buffer.read()
    os._exit(0)  # an orderly shutdown would wait for the batch in progress, and there is nothing to save


if __name__ == "__main__":
    main()
