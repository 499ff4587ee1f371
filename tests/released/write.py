"""Writes the stored fixtures with the code of the release.

    uv run python -m tests.released.write CHECKOUT [runs|files|fleet]

What is stored names no machine: the programs run as modules, in `/` or `HERE`, for a made-up login.
"""

import argparse
import gzip
import os
import re
import shutil
import socket
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from tests import fleet_servers
from tests.released.stores import COMMIT, FOLDER, SECRET, unpack

ROOT = Path(__file__).resolve().parents[2]


def run_released(checkout, module, target, home, **variables):
    environment = {
        "PATH": os.pathsep.join([str(fleet_servers.need("postgres").parent), os.defpath]),
        "PYTHONPATH": os.pathsep.join([str(checkout / "src"), str(ROOT)]),
        "PYTHONDONTWRITEBYTECODE": "1",
        "PYTHONUTF8": "1",
        "LOGNAME": "operator",
        "TZ": "UTC",
        "AWS_EC2_METADATA_DISABLED": "true",
        "KAJITORI_HOME": str(home),
        "KAJITORI_CACHE": str(home.with_name("cache")),
        "KAJITORI_LANG": "en",
        **variables,
    }
    command = [sys.executable, "-m", f"tests.released.{module}", str(target)]
    subprocess.run(command, env=environment, cwd="/", check=True)


def compress(name, content):
    (FOLDER / name).write_bytes(gzip.compress(content, mtime=0))


def anonymous(member):
    member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
    return member


def pack(name, folder):
    marks = [str(ROOT), str(folder.parent), sys.prefix, f"@{socket.gethostname()}"]
    for path in filter(Path.is_file, folder.rglob("*")):
        if found := [mark for mark in marks if mark.encode() in path.read_bytes()]:
            sys.exit(f"{path.relative_to(folder)} holds {found[0]}, which is of this machine.")
    with tarfile.open(FOLDER / name, "w:gz") as tar:
        for path in sorted(folder.iterdir()):
            tar.add(path, path.name, filter=anonymous)


def dump(url):
    """Plain SQL that needs no `psql`. The leases of killed processes are over, whatever the clock says."""
    import psycopg

    with psycopg.connect(url) as connection:
        connection.execute("UPDATE kajitori.leases SET until = 'epoch'")
    program = fleet_servers.need("postgres").with_name("pg_dump")
    script = subprocess.check_output([program, "--no-owner", "--no-privileges", "--rows-per-insert=500", url])
    return re.sub(rb"(?m)^(\\(un)?restrict |SET transaction_timeout).*\n", b"", script)


def write_runs(checkout, scratch):
    described = scratch / "described.json"
    run_released(checkout, "write_runs", described, scratch / "sqlite")
    pack("sqlite.tar.gz", scratch / "sqlite")
    compress("sqlite.json.gz", described.read_bytes())
    with fleet_servers.fresh_database() as url:
        run_released(
            checkout, "write_runs", described, scratch / "empty", KAJITORI_DB=url, KAJITORI_SECRET=SECRET
        )
        compress("postgres.sql.gz", dump(url))
    compress("postgres.json.gz", described.read_bytes())


def write_files(checkout, scratch):
    folder = scratch / "files"
    run_released(checkout, "write_files", folder, folder / "home")
    unpack(backup := folder / "backup.tar", scratch / "backup")
    with tarfile.open(backup, "w") as tar:  # the same members, without their owner's name
        for path in sorted(filter(Path.is_file, (scratch / "backup").rglob("*"))):
            tar.add(path, path.relative_to(scratch / "backup"), filter=anonymous)
    shutil.rmtree(folder / "cache")
    pack("files.tar.gz", folder)


def write_fleet(checkout, scratch):
    (folder := scratch / "fleet").mkdir()
    with fleet_servers.fresh_database() as url:
        fleet = {"TEMPORAL_ADDRESS": fleet_servers.temporal_address(), "TEMPORAL_TASK_QUEUE": "released"}
        run_released(checkout, "write_fleet", folder, scratch / "empty", KAJITORI_DB=url, **fleet)
    pack("fleet.tar.gz", folder)


def main():
    parts = {"runs": write_runs, "files": write_files, "fleet": write_fleet}
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("checkout", type=Path, help=f"a checkout of commit {COMMIT}")
    parser.add_argument("part", nargs="?", choices=parts, help="write only these")
    arguments = parser.parse_args()
    checkout = arguments.checkout.resolve()
    found = subprocess.run(
        ["git", "-C", checkout, "describe", "--always", "--dirty", "--exclude=*"], capture_output=True
    )
    if not (found.stdout.startswith(COMMIT.encode()) and b"dirty" not in found.stdout):
        parser.error(f"{checkout} is not a clean checkout of commit {COMMIT}.")
    FOLDER.mkdir(exist_ok=True)
    for part in [arguments.part] if arguments.part else parts:
        with tempfile.TemporaryDirectory() as scratch:
            parts[part](checkout, Path(scratch))


if __name__ == "__main__":
    main()
