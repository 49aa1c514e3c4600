"""Downloads a source package from wherever pip is configured to look, and runs nothing in it.

`pip download` would build the package's metadata, and install its build tools for that.

Usage: fetch_source_package.py NAME VERSION SHA256 FILE
"""

import hashlib
import os
import sys
from pathlib import Path
from typing import Any

from pip._internal.commands import create_command
from pip._internal.models.target_python import TargetPython


def fetch(name: str, version: str, digest: str) -> bytes:
    command: Any = create_command("download")
    options, _ = command.parse_args(["--no-binary", ":all:", "--no-input"])
    with command.main_context():
        session = command.get_default_session(options)
        finder = command._build_package_finder(options, session, TargetPython())
        for candidate in finder.find_all_candidates(name):
            if str(candidate.version) != version:
                continue
            response = session.get(candidate.link.url_without_fragment, headers={"Accept-Encoding": "identity"})
            if response.ok and hashlib.sha256(response.content).hexdigest() == digest:
                return bytes(response.content)
    sys.exit(f"pip's index has no source package of {name} {version} with the SHA-256 {digest}")


def main() -> None:
    name, version, digest, target = sys.argv[1:]
    content = fetch(name, version, digest)
    partial = Path(f"{target}.{os.getpid()}")
    partial.parent.mkdir(parents=True, exist_ok=True)
    partial.write_bytes(content)
    partial.replace(target)


if __name__ == "__main__":
    main()
