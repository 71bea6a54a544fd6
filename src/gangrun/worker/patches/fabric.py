"""Gives Lightning's Fabric the gang's size. Its own LT_* variables would override what the script passed."""

from __future__ import annotations

import functools
import os
from typing import Any


def patch(module: Any) -> None:
    initialise = module.Fabric.__init__

    @functools.wraps(initialise)
    def initialise_in_gang(self: Any, *args: Any, **kwargs: Any) -> None:
        if not args:
            kwargs.setdefault("num_nodes", int(os.environ["GROUP_WORLD_SIZE"]))
            if kwargs.get("devices", "auto") == "auto":
                kwargs["devices"] = int(os.environ["LOCAL_WORLD_SIZE"])
        initialise(self, *args, **kwargs)

    module.Fabric.__init__ = initialise_in_gang
