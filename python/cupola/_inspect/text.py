"""Writes findings as text."""

from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from cupola._inspect.findings import Findings, SlowPath, Step, groups_of
from cupola._inspect.sources import SourceLine

NUMBERS = "count", "us", "time", "floor", "GFLOP/s", "rate", "bytes"
TENSORS_SHOWN = 3  # Of what a step reads, and of what it writes.

Table = tuple[Sequence[str], list[Sequence[str]]]


def text_of(report: Findings) -> str:
    refusals = Counter((r.first, r.second, r.reason) for r in report.refusals)
    parts = [
        "\n".join(", ".join(f"{title}: {value}" for title, value in line) for line in totals_of(report)),
        _table_of_steps(report),
        table(("graph break at", "because"), [(short_lines([b.line]), b.reason) for b in report.graph_breaks]),
        *(table(*each) for each in reasons_of(report).values()),
        table(("count", "not fused", "with", "because"), [(str(n), *cells) for cells, n in refusals.items()]),
    ]
    return "\n\n".join(part for part in parts if part)


def totals_of(report: Findings) -> list[list[tuple[str, str]]]:
    """In lines: what there is, how long it takes, and what the devices can do."""
    counts: dict[str, Sequence[object]] = {
        "kernels": report.kernels,
        "library calls": report.library_calls,
        "graph breaks": report.graph_breaks,
        "recompiles": report.recompiles,
        "slow paths": report.slow_paths,
    }
    share = report.kernel_share
    times = {
        "eager": time_text(report.eager_microseconds),
        "compiled": time_text(report.compiled_microseconds),
        "its steps": time_text(report.microseconds),
        "in Cupola's kernels": percent(share),
        "in the library's": percent(None if share is None else 1 - share),
    }
    lines = [
        [(title, str(len(found))) for title, found in counts.items()],
        [(title, text) for title, text in times.items() if text],
        [(f"copy on {device}", f"{speed:,.1f} GB/s") for device, speed in report.bandwidths.items()]
        + [(f"matmul in {kind}", f"{rate:,.0f} GFLOP/s") for kind, rate in report.flop_rates.items()],
    ]
    return [line for line in lines if line]


def reasons_of(report: Findings) -> dict[str, Table]:
    """By their titles. Equal rows are counted."""
    matmuls = set(map(id, report.matmuls))
    products = (step for step in report.steps if step.flops or id(step) in matmuls)
    return {
        "Recompiles": _counted(
            ("recompiled", "because"), ((short_lines([r.line]), r.reason) for r in report.recompiles)
        ),
        "Slow paths": _counted(("slow path", "lines", "because"), map(_name_lines_and_reason, report.slow_paths)),
        "Products": _counted(("product", "lines", "because"), map(_name_lines_and_reason, products)),
    }


def _name_lines_and_reason(found: Step | SlowPath) -> tuple[str, ...]:
    return found.name, short_lines(found.lines), found.reason


def _counted(heading: Sequence[str], rows: Iterable[tuple[str, ...]]) -> Table:
    return ("count", *heading), [(str(count), *cells) for cells, count in Counter(rows).items()]


def tensors_text(step: Step) -> str:
    """Such as "bf16[8,64] bf16[64,64] -> bf16[8,64]"."""

    def abridged(tensors: Sequence[str]) -> str:
        more = [f"+{len(tensors) - TENSORS_SHOWN}"] if len(tensors) > TENSORS_SHOWN else []
        return " ".join([*(tensor.replace(" ", "") for tensor in tensors[:TENSORS_SHOWN]), *more])

    return f"{abridged(step.reads)} -> {abridged(step.writes)}".strip()


def rate_text(gigaflops: float | None) -> str:
    return "" if gigaflops is None else f"{gigaflops:,.{0 if gigaflops >= 100 else 1}f}"


def time_text(microseconds: float | None) -> str:
    if microseconds is None:
        return ""
    return f"{microseconds:.1f} us" if microseconds < 1000 else f"{microseconds / 1000:,.2f} ms"


def percent(share: float | None) -> str:
    return "" if share is None else f"{share:.0%}"


def _table_of_steps(report: Findings) -> str:
    total = report.microseconds
    rows = []
    for group in groups_of(report):
        step, time = group.steps[0], group.microseconds
        measured = [""] * 5
        if total and time is not None:
            measured = [f"{time:,.1f}", percent(time / total), percent(group.floor_share)]
            measured += [rate_text(group.gigaflops), percent(group.rate_share)]
        graph = step.graph if step.graph != "forward" else ""
        # Dynamo records no line for a model that is all torch's own modules.
        place = short_lines(step.lines) or " ".join(f"module {name}" for name in step.modules[-1:])
        facts = step.name, step.kind, f"{step.bytes:,}", tensors_text(step), graph, place
        rows.append((str(len(group.steps)), *measured, *facts))
    measures = "us", "time", "floor", "GFLOP/s", "rate"
    return table(("count", *measures, "step", "kind", "bytes", "tensors", "graph", "lines"), rows)


def short_lines(lines: Iterable[SourceLine | None]) -> str:
    by_file: dict[str, list[int]] = {}
    for line in filter(None, lines):
        by_file.setdefault(Path(line.file).name, []).append(line.line)
    return " ".join(f"{file}:{','.join(map(str, sorted(numbers)))}" for file, numbers in by_file.items())


def table(heading: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Leaves out the columns that are empty."""
    columns = []
    for title, *cells in zip(heading, *rows, strict=True):
        if any(cells):
            align = str.rjust if title in NUMBERS else str.ljust
            width = max(map(len, (title, *cells)))
            columns.append([align(cell, width) for cell in (title, *cells)])
    return "\n".join("  ".join(row).rstrip() for row in zip(*columns, strict=True))
