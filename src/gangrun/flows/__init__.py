"""The side of a Metaflow `@gang` step that stays with the flow. The rest is in `metaflow_extensions`."""
