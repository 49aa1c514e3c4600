"""Joins sources into larger translation units, for clang-tidy and for a cold build.

Most of their time goes into the library headers, which a joined unit reads once. For clang-tidy the sources are pasted,
not included, since some checks look at the main file only.

As a program, it prints the group of each source that it is given, as a CMake list.
"""

import bisect
import functools
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

MAX_LINTED_LINES = 5000
MAX_COMPILED_LINES = 2500
# The name that a line at namespace scope declares. clang-format starts those lines, and no others, at the margin.
DECLARED_NAME = re.compile(
    r"^(?!(?:using )?namespace|template|static_assert|TEST_|public:|protected:|private:)"
    r"(?:(?:struct|class|enum class|enum|using|concept) (\w+)(?!\w|::)|\w[^\[(={;\n]*?(?<![\w:~])(\w+) ?[\[(={;])",
    re.MULTILINE,
)
# These would change the meaning of the sources that follow.
LEAKS = re.compile(r"^#\s*(define|undef|pragma)\b", re.MULTILINE)


@dataclass(frozen=True)
class Unit:
    source: Path
    # The compiler's arguments, less those that name this source or its output.
    flags: tuple[str, ...]
    folder: Path
    # The source and all that it includes.
    inputs: frozenset[Path]

    @functools.cached_property
    def text(self) -> str:
        return self.source.read_text(errors="replace").removesuffix("\n") + "\n"

    @functools.cached_property
    def names(self) -> set[str]:
        return {kind or other for kind, other in DECLARED_NAME.findall(self.text)} - {"main"}


def line_count(units: Sequence[Unit]) -> int:
    return sum(unit.text.count("\n") for unit in units)


def may_join(group: Sequence[Unit], unit: Unit, max_lines: int) -> bool:
    """A guess. The linter splits a group that does not compile, and a cold build fails on it."""
    return line_count([*group, unit]) <= max_lines and all(
        other.flags == unit.flags and other.names.isdisjoint(unit.names) for other in group
    )


def make_groups(units: Sequence[Unit], max_lines: int = MAX_LINTED_LINES) -> list[list[Unit]]:
    groups: list[list[Unit]] = []
    alone = []
    for unit in sorted(units, key=lambda unit: unit.source):
        if LEAKS.search(unit.text):
            alone.append([unit])
        elif group := next((group for group in groups if may_join(group, unit, max_lines)), None):
            group.append(unit)
        else:
            groups.append([unit])
    return groups + alone


class JoinedSource:
    def __init__(self, units: Sequence[Unit]) -> None:
        self.units = units
        self.text = ""
        self.first_lines = []
        for number, unit in enumerate(units):
            self.first_lines.append(self.text.count("\n") + 1)
            # A definition makes readability-duplicate-include forget the includes so far.
            self.text += f"#define JOINED_SOURCE_{number}\n"
            self.text += unit.text.replace("\nint main(", f"\nint main_{number}(")

    def unit_at(self, line: int) -> Unit:
        return self.units[bisect.bisect_right(self.first_lines, line) - 1]


def main() -> None:
    units = [Unit(Path(name), (), Path(), frozenset()) for name in sys.argv[1:]]
    groups = [group for group in make_groups(units, MAX_COMPILED_LINES) if len(group) > 1]
    names = {unit: f"joined_{number}" for number, group in enumerate(groups) for unit in group}
    print(";".join(names.get(unit, "alone") for unit in units))


if __name__ == "__main__":
    main()
