"""Tools, environments and rewards as users of TRL and SkyRL write them."""

import asyncio
import ctypes
import os
import random
import signal
import subprocess
import sys
import threading
import time
from dataclasses import dataclass
from pathlib import Path


async def double(n: int) -> int:
    """Doubles a number.

    Args:
        n: The number.
    """
    await asyncio.sleep(0)
    if n % 4 == 0:
        raise ValueError("no fours")
    return 2 * n


@dataclass
class Total:
    value: int


class Counter:
    """TRL's kind."""

    def __init__(self):
        self.lock = threading.Lock()

    def reset(self, start, **kwargs):
        self.total = Total(start)
        return f" From {start}."

    def double(self, n: int) -> int:
        """Adds twice a number.

        Args:
            n: The number.
        """
        self.total.value += 2 * n
        return self.total.value

    async def get_reward(self):
        return self.total.value


def minus_total(completions, environments, **kwargs):
    assert all(completion[0]["role"] == "assistant" for completion in completions)
    return [-environment.total.value for environment in environments]


def say(text, reward=0.0, done=False):
    return {"observations": [{"role": "user", "content": text}], "reward": reward, "done": done}


class Parity:
    """Its answers come back in a different order in every run, and it draws random numbers of its own."""

    def step(self, text):
        time.sleep(os.urandom(1)[0] / 10_000)
        return say(f"{len(text)} {random.randrange(100)}", reward=sum(map(ord, text)) % 2)


class Sky:
    def __init__(self, env_config, extras):
        self.extras = extras
        self.turns = 0

    def init(self, prompt):
        return [{"role": "system", "content": f"{self.extras['max_turns']} turns"}, *prompt], {}

    def step(self, action):
        self.turns += 1
        return say(self.extras["reply"], reward=self.turns, done=self.turns == 3)

    def close(self):
        Path(self.extras["closed"]).touch()


class Faulty:
    def reset(self, fault, **kwargs):
        self.fault = fault
        if fault == "reset":
            raise KeyError("cannot start")

    def step(self, text):
        match self.fault:
            case "raise":
                raise RuntimeError("broken \x1b[2J")
            case "exit":
                os._exit(3)
            case "sys.exit":
                sys.exit(0)
            case "segfault":
                ctypes.string_at(0)
            case "hang":
                time.sleep(1000)
            case "print":
                while True:
                    print("\x1b[2J" * 1000)
            case "stop signals":
                signal.raise_signal(signal.SIGTERM)
                signal.raise_signal(signal.SIGINT)
            case "shape":
                return "hello"
            case "long":
                return say("x" * 10**7, reward=1)
        return say("ok", reward=sum(map(ord, text)) % 2)


class Server:
    """It never stops the program that it starts. Closing it writes that program's id."""

    def __init__(self, file, fails):
        self.file, self.fails = Path(file), fails
        self.pid = subprocess.Popen(["sleep", "1000"]).pid

    def step(self, text):
        if self.fails:
            raise RuntimeError("broken")
        return say("ok", reward=1, done=True)

    def close(self):
        self.file.write_text(str(self.pid))


class Gate:
    """The first episode's step returns only once the other episode is over."""

    def reset(self, waits, gate, **kwargs):
        self.waits, self.gate = waits, Path(gate)

    def step(self, text):
        while self.waits and not self.gate.exists():
            time.sleep(0.01)
        return say("on", reward=1)

    def close(self):
        self.gate.touch()
