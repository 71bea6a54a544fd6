"""Errors that gangrun raises inside a job."""


class LaunchError(RuntimeError):
    """The job was started in a way that cannot give one training. The server knows not to retry it."""

    __module__ = "gangrun"
