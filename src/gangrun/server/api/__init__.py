"""The routes and sockets."""
