"""This package puts any agent in Slack. Importing it needs no extra; entering `Slack` needs `kajitori[slack]`."""

from kajitori.channels.slack.channel import Slack
from kajitori.channels.slack.setup import manifest

__all__ = ["Slack", "manifest"]
