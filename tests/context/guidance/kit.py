"""Builds folders, and runs an agent on them."""

from kajitori import Agent, Capability
from kajitori.testing import ScriptedModel


def write(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return root


class Ears(Capability):
    def __init__(self):
        self.events = []

    def on_event(self, ctx, event):
        self.events.append(event)

    @property
    def notices(self):
        return [event.data["text"] for event in self.events if event.kind == "notice"]


def told(capability):
    """The instructions that the model is sent, and the notices that the user gets."""
    model, ears = ScriptedModel("Done."), Ears()
    Agent(model=model, use=[capability, ears]).run_sync("Go.")
    return model.requests[0].epoch.instructions, ears.notices
