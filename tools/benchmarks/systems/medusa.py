"""Installs Medusa's Redis bus, once, into the git-ignored build folder."""

import json
import subprocess
from pathlib import Path

from harness.server import find_program

PACKAGES = ["@medusajs/event-bus-redis@2.21", "@medusajs/framework@2.21", "pg@8"]
FOLDER = Path(__file__).parents[3] / "build" / "node"
ENVIRONMENT = {"NODE_PATH": str(FOLDER / "node_modules"), "MEDUSA_DISABLE_TELEMETRY": "true"}


def command(role: str) -> list[str]:
    return [str(find_program("node")), str(Path(__file__).with_suffix(".js")), role]


def installed_version() -> str:
    find_program("node")
    if not (FOLDER / "package.json").exists():  # npm writes it last.
        npm = find_program("npm")
        print("Installing Medusa's bus with npm", flush=True)
        FOLDER.mkdir(parents=True, exist_ok=True)
        flags = ["--ignore-scripts", "--no-package-lock", "--no-audit", "--no-fund", "--loglevel=error"]
        subprocess.run([str(npm), "install", "--prefix", str(FOLDER), *flags, *PACKAGES], check=True)
    manifest = FOLDER / "node_modules/@medusajs/event-bus-redis/package.json"
    return str(json.loads(manifest.read_text())["version"])
