"""What can be checked of the Dockerfile and compose.yaml without a container engine."""

import re
import shlex
from pathlib import Path

import yaml

from kajitori.cli.parser import parse
from kajitori.fleet import worker

ROOT = Path(__file__).resolve().parents[2]


def read(name):
    return (ROOT / name).read_text(encoding="utf-8")


def test_all_that_the_image_copies_exists_and_is_let_through():
    lines = re.findall(r"^COPY (?!--)(.*) \S+$", read("Dockerfile"), re.M)
    copied = {name for line in lines for name in line.split()}
    assert copied == set(re.findall(r"^!(.*)", read(".dockerignore"), re.M))
    assert [name for name in copied if not (ROOT / name).exists()] == []


def test_the_commands_are_ours_and_a_worker_has_time_to_drain():
    services = yaml.safe_load(read("compose.yaml"))["services"]
    serving, working = (parse(shlex.split(services[name]["command"])) for name in ("serve", "worker"))
    assert (
        serving.port == working.health and f"{serving.port})" in services["serve"]["healthcheck"]["test"][-1]
    )
    minutes = int(services["worker"]["stop_grace_period"].removesuffix("m"))
    assert minutes * 60 > working.drain_seconds + worker._EFFECT_SECONDS + worker._REPORT_SECONDS
