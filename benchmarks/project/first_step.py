"""Ends a process as soon as it has taken a step."""

import os
import time


class Exit:
    def on_step(self, run=None):
        os.write(1, f"\n{time.time()}\n".encode())
        os._exit(0)
