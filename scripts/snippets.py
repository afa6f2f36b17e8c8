"""Keeps the docs' C and C++ snippets equal to code that the tests compile: snippets.py [--check]

In Markdown, `<!-- from: FILE -->` or `<!-- from: FILE#NAME -->` precedes a code block. In FILE, a named snippet lies
between the lines `// [NAME]` and `// [/NAME]`.
"""

import argparse
import re
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
BLOCK = re.compile(r"(?:<!-- from: (\S+?)(?:#(\S+))? -->\n)?```(c|cpp)\n.*?```\n", re.DOTALL)


def current(block: re.Match[str]) -> str:
    path, name, language = block.groups()
    if path is None:
        sys.exit(f"this snippet names no source:\n{block[0]}")
    code = (ROOT / path).read_text()
    if name:
        code = textwrap.dedent(code.split(f"// [{name}]\n")[1].split(f"// [/{name}]")[0].rstrip() + "\n")
    return f"<!-- from: {path}{'#' + name if name else ''} -->\n```{language}\n{code}```\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    check = parser.parse_args().check
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        text = BLOCK.sub(current, page.read_text())
        if check and text != page.read_text():
            sys.exit(f"{page.name} has stale snippets; run scripts/snippets.py")
        if not check:
            page.write_text(text)


if __name__ == "__main__":
    main()
