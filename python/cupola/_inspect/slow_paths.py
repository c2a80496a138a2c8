"""Names the work that Cupola runs in a slower way than it could."""

from collections.abc import Iterator, Sequence

from cupola._inspect.findings import Findings, SlowPath, Step

SOFTMAXES = {"aten::_softmax", "aten::_safe_softmax"}
BATCHED_MATMULS = {"aten::bmm", "aten::baddbmm"}
HOST_READS = {"aten::_local_scalar_dense", "aten::nonzero", "aten::masked_select", "aten::_unique2"}
# The host is the limit where a graph takes this much longer than its steps.
HOST_BOUND = 1.5


def slow_paths_of(report: Findings) -> Iterator[SlowPath]:
    for place, step in enumerate(report.steps):
        if reason := _unfused_attention(place, report.steps) or _left_to_torch(step):
            yield SlowPath(step.name, step.lines, reason)
    whole, steps = report.compiled_microseconds, report.microseconds
    if whole and steps and whole > HOST_BOUND * steps:
        has_gpu = any(device.startswith("cuda") for device in report.bandwidths)
        advice = (
            'mode="reduce-overhead" replays the launches as one.' if has_gpu else "A larger batch spreads that cost."
        )
        yield SlowPath("the host", (), f"The graphs take {whole / steps:.1f} times as long as their steps. {advice}")


def _left_to_torch(step: Step) -> str:
    """The library's products are no slow path: they are its where it is as fast."""
    if step.kind != "library" or step.flops or step.name.startswith("cupola::"):
        return ""
    if step.name.startswith("python::"):
        return "It calls back into Python, so it fuses with nothing and no CUDA graph can hold it."
    if step.name in HOST_READS:
        return "The host needs its result or its size, so on a GPU it waits for all the work before it."
    return step.reason


def _unfused_attention(place: int, steps: Sequence[Step]) -> str:
    softmax = steps[place]
    if not SOFTMAXES.intersection(softmax.operators):
        return ""
    before = (steps[producer] for producer in softmax.producers)
    after = (step for step in steps[place + 1 :] if place in step.producers)
    if not all(any(BATCHED_MATMULS.intersection(step.operators) for step in side) for side in (before, after)):
        return ""
    if "aten::_safe_softmax" in softmax.operators:
        return "Every score goes through memory, since torch has no fused attention for these dtypes, masks or dropout."
    return "Every score goes through memory, since fuse_attention is off or found no form of attention that it fuses."
