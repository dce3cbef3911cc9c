"""Installs the peers that run on Node.js, once, into the git-ignored build folder."""

import json
import subprocess
from pathlib import Path

from harness.server import find_program

PACKAGES = {"@medusajs/event-bus-redis": "2.21", "@medusajs/framework": "2.21", "graphile-worker": "0.17", "pg": "8"}
FOLDER = Path(__file__).parents[3] / "build" / "node"
MODULES = FOLDER / "node_modules"
ENVIRONMENT = {"NODE_PATH": str(MODULES), "MEDUSA_DISABLE_TELEMETRY": "true"}


def command(script: str, role: str) -> list[str]:
    return [str(find_program("node")), str(Path(__file__).with_name(script)), role]


def installed_version(package: str) -> str:
    find_program("node")
    manifest = FOLDER / "package.json"  # npm writes it last.
    if not manifest.exists() or PACKAGES.keys() - json.loads(manifest.read_text())["dependencies"]:
        npm = find_program("npm")
        print("Installing Medusa's bus and Graphile Worker with npm", flush=True)
        FOLDER.mkdir(parents=True, exist_ok=True)
        flags = ["--ignore-scripts", "--no-package-lock", "--no-audit", "--no-fund", "--loglevel=error"]
        wanted = [f"{name}@{version}" for name, version in PACKAGES.items()]
        subprocess.run([str(npm), "install", "--prefix", str(FOLDER), *flags, *wanted], check=True)
    return str(json.loads((MODULES / package / "package.json").read_text())["version"])
