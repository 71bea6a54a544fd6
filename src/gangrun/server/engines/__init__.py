"""The server's side of engines: it carries out the core's requests, and tells it the answers."""
