"""Nodes from Kubernetes: an Indexed Job for each request, and a pod for each node."""

from gangrun.engines.kubernetes.engine import Kubernetes

__all__ = ["Kubernetes"]
