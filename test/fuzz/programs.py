"""Random tensor programs, as source text, whose results are exact in any order of summation.

Values stay small whole numbers, so a compiled program must give eager's bits, strides and aliasing.
"""

import random
import re
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F

SIZES = [1, 2, 3, 4, 5, 7, 8, 12, 16, 17, 24, 33, 64, 70, 130, 300, 1100]
DTYPES = ["float32", "float32", "bfloat16", "float16", "float64", "int64", "int32", "int8", "uint8"]
MOST_ELEMENTS = 40_000
LARGEST_VALUE = 2000  # Sums of MOST_ELEMENTS values stay exact only while they are this small on average.


@dataclass(frozen=True)
class Program:
    inputs: tuple[str, ...]  # Expressions for x0, x1, ...
    lines: tuple[str, ...]
    results: tuple[str, ...]
    dynamic: bool

    def __str__(self):
        names = ", ".join(f"x{i}" for i in range(len(self.inputs)))
        body = "".join(f"    {line}\n" for line in self.lines)
        return (
            f"def make():\n    return [{', '.join(self.inputs)}]\n"
            f"def program({names}):  # dynamic={self.dynamic}\n{body}    return [{', '.join(self.results)}]\n"
        )

    def load(self, device):
        """The function, and one that makes its arguments."""
        scope = environment(device)
        exec(compile(str(self), f"<program {hash(self)}>", "exec"), scope)
        return scope["program"], scope["make"]

    def simpler(self):
        for i in range(len(self.results)):
            yield replace(self, results=self.results[:i] + self.results[i + 1 :])
        for i in reversed(range(len(self.lines))):
            yield replace(self, lines=self.lines[:i] + self.lines[i + 1 :])
        for i, line in reversed(list(enumerate(self.lines))):
            name, _, expression = line.partition(" = ")
            for operand in sorted(set(re.findall(r"\b[vx]\d+\b", expression))):
                yield self.bypassing(i, name, operand)
        if self.dynamic:
            yield replace(self, dynamic=False)

    def bypassing(self, line, name, operand):
        def renamed(texts):
            return tuple(re.sub(rf"\b{name}\b", operand, text) for text in texts)

        return replace(self, lines=self.lines[:line] + renamed(self.lines[line + 1 :]), results=renamed(self.results))


def environment(device):
    def whole(seed, dtype, *shape):
        values = torch.randint(
            0 if dtype == torch.uint8 else -3, 4, shape, generator=torch.Generator().manual_seed(seed)
        )
        return values.to(device, dtype)

    return {"torch": torch, "F": F, "whole": whole}


def input_text(rng, shape):
    head = f"whole({rng.randrange(1000)}, torch.{rng.choice(DTYPES)}"
    layout = rng.random()
    if layout < 0.2:
        order = rng.sample(range(len(shape)), len(shape))
        return f"{head}, *{[shape[axis] for axis in order]}).permute({[order.index(i) for i in range(len(shape))]})"
    if layout < 0.35:
        return f"{head}, *{[*shape[:-1], shape[-1] + 3]})[..., 1:-2]"
    return f"{head}, *{shape})"


def pointwise(rng, a, b, x):
    return rng.choice(
        [
            f"{a} + {b}",
            f"{a} - {b}",
            f"{a} * {b}",
            f"torch.maximum({a}, {b})",
            f"torch.where({a} > 0, {a}, {b})",
            f"({a} < {b}).to({a}.dtype)",
            f"{a} * 2 + 1",
            f"-{a}",
            f"{a}.abs()",
            f"{a} % 3",
            f"{a}.clamp(0, 5).to(torch.{rng.choice(DTYPES)})",
            f"{a}.float().exp2().clamp(1, 8)",
            f"torch.where({b}[..., :1] > 0, {a}.float() * 4 / {b}[..., -1:].clamp(1, 2), 0).to({a}.dtype)",
            f"{a} * (torch.arange({a}.shape[-1], device={a}.device) <= {b}[..., :1].long())",
            f"{a}.clone()",
            f"{a}.contiguous()",
            f"{a} + torch.arange({a}.shape[-1], device={a}.device) % 4",
        ]
    )


def view(rng, a, b, x):
    axis, other = rng.randrange(x.dim()), rng.randrange(x.dim())
    size = x.shape[axis]
    return rng.choice(
        [
            f"{a}.transpose({axis}, {other})",
            f"{a}.reshape(-1, {rng.choice([n for n in SIZES if x.numel() % n == 0])})",
            f"{a}.reshape({rng.choice([n for n in SIZES if x.numel() % n == 0])}, -1).t()",
            f"{a}.flatten({min(axis, other)}, {max(axis, other)})",
            f"{a}.unsqueeze({axis})",
            f"{a}.select({axis}, {rng.randrange(size)})",
            f"{a}[{':, ' * axis}{rng.randrange(size)}::{rng.randint(1, 3)}]",
            f"{a}.chunk(2, {axis})[{rng.choice([0, -1])}]",
            f"{a}.unsqueeze(0).expand({rng.randint(2, 4)}, *{a}.shape)",
            f"{a}.diagonal(0, {axis}, {other})",
            f"{a}.unfold({axis}, 2, {rng.randint(1, 2)})",
        ]
    )


def rearrangement(rng, a, b, x):
    axis = rng.randrange(x.dim())
    index = f"({b}.flatten()[:9].long() % {a}.shape[{axis}])"
    return rng.choice(
        [
            f"torch.cat([{a}, {b}], {axis})",
            f"torch.cat([{a} + 1, {a}] * {rng.choice([1, 1, 5])}, {axis})",
            f"torch.stack([{a}, {b}], {axis})",
            f"F.pad({a}, ({rng.randint(-1, 8)}, {rng.randint(0, 8)}), value=2)",
            f"{a}.flip({axis})",
            f"{a}.repeat_interleave({rng.randint(2, 3)}, {axis})",
            f"{a}.roll({rng.randint(-9, 9)}, {axis})",
            f"{a}.index_select({axis}, {index})",
            f"{a}.gather({axis}, {a}.long() % {a}.shape[{axis}])",
            f"{a}.float().index_add({axis}, {index}, {a}.float().index_select({axis}, {index}))",
        ]
    )


def selection(rng, a, b, x):
    axis, window, stride = rng.randrange(x.dim()), rng.randint(1, 3), rng.randint(1, 3)
    places = f"{a}.long() % {a}.shape[{axis}]"
    index = f"({b}.flatten()[:9].long() % {a}.shape[{axis}])"
    return rng.choice(
        [
            f"{a}.index_fill({axis}, {index}, 3)",
            f"{a}.masked_scatter({a} > 1, {a} + 1)",
            f"{a}.float().scatter_reduce({axis}, {places}, {a}.float() % 2, 'sum', include_self=False)",
            f"torch.bucketize({a}.contiguous(), torch.arange(-3, 9, 2, device={a}.device))",
            f"F.max_pool2d({a}.float(), {window + 1}, {stride}, 1, {rng.randint(1, 2)}, {rng.random() < 0.5})",
            f"F.avg_pool2d({a}.float(), {window}, {stride}, {window // 2}, divisor_override=1)",
            f"F.adaptive_max_pool2d({a}.float(), ({window}, {stride + 2}), return_indices=True)[1] % 9",
        ]
    )


def reduction(rng, a, b, x):
    axes = rng.sample(range(x.dim()), rng.choice([1, 1, rng.randint(1, x.dim())]))
    keep = rng.random() < 0.7
    return rng.choice(
        [
            f"{a}.sum({axes}, keepdim={keep}) % 7",
            f"{a}.amax({axes}, keepdim={keep})",
            f"{a}.argmin({axes[0]}, keepdim={keep}) % 5",
            f"{a} - {a}.amin({axes}, keepdim=True)",
            f"({a} - {a}.sum({axes}, keepdim=True) % 3).amax({axes}, keepdim=True) + {a}",
            f"{a}.float().cumsum({axes[0]}) % 5",
            f"({a} > 2).any({axes[0]}, keepdim={keep}).int()",
        ]
    )


def update(rng, a, b, x):
    return rng.choice([f"{a}.add_(1)", f"{a}.copy_({b}.clamp(0, 5))", f"{a}.mul_({b} > 0)", f"{a}[::2].neg_()"])


KINDS = [pointwise] * 5 + [view] * 3 + [rearrangement] * 2 + [reduction] * 3 + [selection, update]


def overlaps_itself(tensor):
    offsets = torch.arange(tensor.untyped_storage().nbytes() // tensor.element_size())
    return offsets.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).unique().numel() < tensor.numel()


def generate(seed):
    rng = random.Random(seed)
    shape = [MOST_ELEMENTS]
    while torch.Size(shape).numel() >= MOST_ELEMENTS // 2:
        shape = rng.choices(SIZES, k=rng.randint(1, 4))
    shapes = [shape] + [[size if rng.random() < 0.8 else 1 for size in shape] for _ in range(rng.randint(0, 2))]
    inputs = [input_text(rng, each) for each in shapes]
    scope = environment("cpu")
    values = {f"x{i}": eval(text, scope) for i, text in enumerate(inputs)}
    lines = []
    kinds = rng.sample(KINDS, rng.choice([2, 4, len(KINDS)]))  # Few kinds make long chains of one.
    for _ in range(rng.randint(4, 22)):
        names = list(values)
        a, b = (rng.choice(names[-3:] if rng.random() < 0.6 else names) for _ in range(2))
        kind = rng.choice(kinds)
        if values[a].dim() == 0 or (kind is update and overlaps_itself(values[a])):
            continue
        text = kind(rng, a, b, values[a])
        try:
            if torch.broadcast_shapes(values[a].shape, values[b].shape).numel() > MOST_ELEMENTS:
                continue
        except RuntimeError:
            pass
        try:
            result = eval(text, scope, values)
        except (RuntimeError, IndexError, ValueError):
            continue
        if kind is update:
            lines.append(text)
        elif 0 < result.numel() <= MOST_ELEMENTS and result.double().abs().max() <= LARGEST_VALUE:
            lines.append(f"v{len(lines)} = {text}")
            values[f"v{len(lines) - 1}"] = result
    names = list(values)
    results = sorted({names[-1], *rng.choices(names, k=rng.randint(1, 4))})
    return Program(tuple(inputs), tuple(lines), tuple(results), dynamic=rng.random() < 0.25)
