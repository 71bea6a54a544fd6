"""Nodes from AWS Batch: each request is one multi-node parallel job."""

from gangrun.engines.aws_batch.engine import AwsBatch

__all__ = ["AwsBatch"]
