"""Studio is a page for working with agents and seeing what they did, on top of the HTTP API."""
