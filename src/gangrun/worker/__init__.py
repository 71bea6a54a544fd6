"""The in-job calls. Standard library only, so that an agent can lend them to any environment."""
