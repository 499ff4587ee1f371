"""Ask about a folder through the reference filesystem MCP server, which may only list and read.

npm install --global @modelcontextprotocol/server-filesystem
python examples/mcp_client.py FOLDER "What does notes.txt say?"
"""

import sys
from pathlib import Path

from kajitori import Agent, Budget, ModelSettings
from kajitori.mcp import Mcp

if len(sys.argv) != 3:
    sys.exit(__doc__)
folder, question = Path(sys.argv[1]).resolve(), sys.argv[2]

# The server is unvetted, so its own "read-only" hints count for nothing: `effects` is our word for these two.
# They are pinned at the first run. If an upgrade of the server changes one, `kajitori mcp accept` shows how.
files = Mcp.stdio(
    "files",
    "mcp-server-filesystem",
    folder,
    tools=["list_directory", "read_text_file"],
    effects={"*": "read"},
    sensitivity="private",
)
agent = Agent(
    "reader",
    instructions=f"Answer briefly, from the files in {folder}.",
    use=[files],
    budget=Budget(steps=6),
    settings=ModelSettings(max_output_tokens=200),
)
run = agent.run_sync(question)
print(run.output if run.status == "completed" else f"{run.status}: {run.reason}")
