"""A multi-worker strategy makes TensorFlow swallow SIGTERM, so a stop would use up its whole grace period."""

from __future__ import annotations

import functools
import signal
from contextlib import suppress
from typing import Any


def patch(tensorflow: Any) -> None:
    strategy = tensorflow.distribute.MultiWorkerMirroredStrategy
    original = strategy.__init__

    @functools.wraps(original)
    def keeping_the_handler(*arguments: Any, **keywords: Any) -> None:
        original(*arguments, **keywords)
        # Python still knows the handler that native code replaced: the script's own, or the default.
        with suppress(ValueError, TypeError):  # only the main thread may set one
            signal.signal(signal.SIGTERM, signal.getsignal(signal.SIGTERM))

    strategy.__init__ = keeping_the_handler
