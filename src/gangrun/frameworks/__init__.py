"""From a gang's layout to the processes that one node starts, and their variables."""
