"""Checks this installation of Cupola, manages its cache of compiled kernels, and describes saved models."""

import argparse
import json
import os
import sys
import textwrap
from collections.abc import Sequence
from dataclasses import asdict

from cupola import _C, __version__
from cupola._cli.cache import cache_state, entries_text, prune, size_text
from cupola._cli.describe import description_of, lines_of, printable
from cupola._cli.doctor import examine


def run_doctor(arguments: argparse.Namespace) -> int:
    findings = []
    for finding in examine():
        findings.append(finding)
        if not arguments.json:
            text = "\n".join(filter(None, [finding.detail, finding.remedy]))
            print(f"{finding.status:<9}{finding.name:<10}{textwrap.indent(text, ' ' * 19).lstrip()}", flush=True)
    healthy = all(finding.status != "failed" for finding in findings)
    if arguments.json:
        print(json.dumps({"ok": healthy, "checks": [asdict(finding) for finding in findings]}, indent=2))
    return 0 if healthy else 1


def run_cache(arguments: argparse.Namespace) -> int:
    limit = _C.cache_limit()
    report, lines = {}, []
    if arguments.action != "show":
        size = limit if arguments.size is None else arguments.size
        removed = prune(0 if arguments.action == "clear" else size)
        report = {"removed_entries": removed.entries, "removed_bytes": removed.bytes}
        lines.append(f"Removed {entries_text(removed.entries)}, {size_text(removed.bytes)}")
    state = cache_state()
    lines.append(f"{state.folder} is not used: {state.problem}" if state.problem else state.summary())
    print(json.dumps(asdict(state) | report, indent=2) if arguments.json else "\n".join(lines))
    return 0


def run_describe(arguments: argparse.Namespace) -> int:
    description = description_of(arguments.file)
    print(json.dumps(description, indent=2) if arguments.json else "\n".join(map(printable, lines_of(description))))
    return 0


def byte_count(text: str) -> int:
    count = _C.bytes_from(text)
    if count is None:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size, such as 500M or 2G")
    return count


def parse(words: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m cupola", description=__doc__)
    parser.add_argument("--version", action="version", version=f"cupola {__version__}")
    commands = parser.add_subparsers(title="commands", required=True)

    doctor = commands.add_parser(
        "doctor",
        help="check this machine, and run a kernel on each device",
        description="Reports torch, the driver, NVRTC, the host compiler and the cache, runs a kernel on each device, "
        "and says how to mend what is missing. The exit status is 1 if a check failed.",
    )
    doctor.set_defaults(run=run_doctor)

    cache = commands.add_parser(
        "cache",
        help="show, prune or clear the cache of compiled kernels",
        description="Shows, prunes or clears the cache of compiled kernels. It removes only Cupola's own entries, and "
        "is safe while other processes use them. CUPOLA_CACHE_DIR sets the folder and CUPOLA_CACHE_SIZE the limit.",
    )
    cache.add_argument(
        "action",
        nargs="?",
        choices=["show", "prune", "clear"],
        default="show",
        help="show (the default) changes nothing; prune removes the least recently used entries; clear removes all",
    )
    cache.add_argument("--size", type=byte_count, help="what prune leaves, such as 200M (default: the limit)")
    cache.set_defaults(run=run_cache)

    describe = commands.add_parser(
        "describe",
        help="show how a saved model is called",
        description="Shows a saved model's entry points, with the names, dtypes and shapes of their arguments and "
        "results, and its state. It checks that the file is whole, and runs nothing in it.",
    )
    describe.add_argument("file", metavar="FILE", help="what cupola.save wrote")
    describe.set_defaults(run=run_describe)

    for command in doctor, cache, describe:
        command.add_argument("--json", action="store_true", help="print one JSON object")
    arguments = parser.parse_args(words)
    if arguments.run is run_cache and arguments.size is not None and arguments.action != "prune":
        cache.error("--size goes with prune")
    return arguments


def main(words: Sequence[str] | None = None) -> int:
    arguments = parse(words)
    try:
        status: int = arguments.run(arguments)
        sys.stdout.flush()
    except RuntimeError as error:
        if arguments.json:
            print(json.dumps({"error": str(error)}))
        print(error, file=sys.stderr)
        return 1
    except BrokenPipeError:  # The reader, such as `head`, has all that it wants.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Or the flush at exit raises it again.
        return 1
    return status


if __name__ == "__main__":
    sys.exit(main())
