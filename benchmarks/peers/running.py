"""Installing a peer under `benchmarks/.peers`, and running it on the rig's workload."""

import json
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory

from msgspec import Struct

from benchmarks.meter import Reading, measure
from benchmarks.rig import MAX_TOKENS, PREAMBLE, Rig

_HERE = Path(__file__).parent
OFFLINE = {
    "TELEMETRY_ENABLED": "false",
    "CURATOR_DISABLE_RICH_DISPLAY": "1",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "HF_HUBOFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}


class Peer(Struct, frozen=True):
    name: str
    key: str
    requirements: tuple[str, ...]

    def install(self) -> Path:
        """Its interpreter."""
        folder = _HERE.parent / ".peers" / self.key
        python, uv = folder / "bin" / "python", [sys.executable, "-m", "uv", "--quiet"]
        if not python.exists():
            subprocess.run([*uv, "venv", "--python", sys.executable, folder], check=True)
        installed = folder / "requirements.txt"
        wanted = "\n".join(self.requirements)
        if not installed.exists() or installed.read_text(encoding="utf-8") != wanted:
            install = ["pip", "install", "--compile-bytecode", "--python", python]
            subprocess.run([*uv, *install, *self.requirements], check=True)
            installed.write_text(wanted, encoding="utf-8")
        return python

    def sweep(self, rig: Rig, model: str, cells: int, limits: Mapping[str, float] = {}) -> Reading:
        with TemporaryDirectory(dir=rig.scratch) as folder:
            order = {
                "model": model,
                "cells": cells,
                "preamble": PREAMBLE,
                "max_tokens": MAX_TOKENS,
                "concurrency": 200,
                "limits": limits,
                "folder": folder,
            }
            python = self.install()
            # Curator would download a tokenizer of which LiteLLM ships a copy.
            tokenizers = python.parent.parent.glob("lib/*/site-packages/litellm/*/tokenizers")
            env = {"HOME": folder, "TIKTOKEN_CACHE_DIR": str(next(tokenizers, folder))}
            command = [python, _HERE / f"on_{self.key}.py", json.dumps(order)]
            reading = measure(command, rig.env | OFFLINE | env)
        if (paid := rig.stats(model)["paid"]) < cells:
            raise RuntimeError(f"{self.name} bought {paid} of {cells} cells")
        return reading


INSPECT = Peer("inspect-ai", "inspect", ("inspect-ai==0.3.298", "openai==3.76.1"))
CURATOR = Peer("Curator", "curator", ("bespokelabs-curator==0.1.31",))
ASYNCIO = Peer("bare asyncio", "asyncio", ("openai[aiohttp]==3.76.1",))
LITELLM = Peer("LiteLLM proxy", "litellm", ("litellm[proxy]==1.108.22",))
