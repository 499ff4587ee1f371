"""An agent that plays a list of calls, between which the user does things."""

import os
import stat

from kajitori import Agent, Files, Workspace
from kajitori.testing import ScriptedModel, call


def read(path, **more):
    return call("read_file", path=path, **more)


def write(path, content):
    return call("write_file", path=path, content=content)


def edit(path, old, new):
    return call("edit_file", path=path, old=old, new=new)


def shell(command):
    return call("shell", command=command)


def script(*items, **options):
    """A function among the items is the user, who acts while the model thinks of the next call."""
    replies, acts = [], []
    for item in (*items, "Done."):
        if callable(item):
            acts.append(item)
        else:
            replies.append(lambda request, item=item, acts=acts: [[act() for act in acts], item][1])
            acts = []
    return ScriptedModel(*replies, **options)


def agent(folder, *items, name="coder", tools=(), use=(), **options):
    workspace = Workspace(folder, confined=True, **options)
    return Agent(name, model=script(*items), tools=tools, use=[Files(folder), workspace, *use])


def saves(file, text):
    return lambda: file.write_bytes(text.encode())


def fill(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def state(folder):
    found = {}
    for path in folder.rglob("*"):
        mode = path.lstat().st_mode
        content = os.readlink(path) if stat.S_ISLNK(mode) else stat.S_ISREG(mode) and path.read_bytes()
        found[path.relative_to(folder).as_posix()] = (mode, content)
    return found


def holders(home, text):
    """The files of the workspaces' copies that have the text."""
    return [path for path in home.glob("workspaces/**/*") if path.is_file() and text in path.read_bytes()]
