"""The mirror: a copy of a job in ClearML, as one task. Nothing else ever waits for it."""
