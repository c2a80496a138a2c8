"""Translates one of AOTAutograd's FX graphs into a Trace."""

import contextlib
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import sympy
import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_aggregate

from cupola._C import Index, Kind, Options, Reference, Subgraph, Trace
from cupola._compile import flex, flex_strips, formulas, host, quant
from cupola._compile.control_flow import as_builtin
from cupola._compile.functionalized import expand_wrappers, lazy_clone
from cupola._compile.host import HostCall, Slot
from cupola._compile.symbols import Symbols
from cupola._compiled import CompiledGraph, Traced
from cupola._torch_compat import OpOverload, functions_with_effects, is_zero_tensor, pytree, schema_of
from cupola._torch_compat.aot_autograd import SavedForBackwardsAOTOutput, SavedForBackwardsNoVcCheckAOTOutput

CPU = torch.device("cpu")
SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
NUMBER_DTYPES = {
    (bool, torch.SymBool): torch.bool,
    (int, torch.SymInt): torch.int64,
    (float, torch.SymFloat): torch.float64,
}
PLAIN_ARGUMENTS = (bool, int, float, complex, str, torch.dtype, torch.device, torch.layout, torch.memory_format)
LAYOUT_QUERIES = {"aten::sym_size", "aten::sym_stride", "aten::sym_numel", "aten::sym_storage_offset"}
COLLECTIVES = {"c10d", "_c10d_functional", "c10d_functional"}
SAVED = SavedForBackwardsAOTOutput, SavedForBackwardsNoVcCheckAOTOutput
ARITHMETIC_MODULES = {"_operator", "math", "builtins", "torch"}
BITWISE = {operator.and_: "bit_and", operator.or_: "bit_or"}
# The example of a node that has none.
UNKNOWN = object()


def translate(
    module: GraphModule, options: Options, *, keep_nodes: bool = False, seeds_each_call: bool = False
) -> CompiledGraph:
    return Translator(module, options, keep_nodes=keep_nodes).run(seeds_each_call=seeds_each_call)


class Translator:
    def __init__(
        self, module: GraphModule, options: Options, *, keep_nodes: bool = False, caller: "Translator | None" = None
    ) -> None:
        """The module is a subgraph if it has a `caller`."""
        quant.inline_regions(module)
        expand_wrappers(module.graph)
        self._module = module
        self._caller = caller
        self._options = options
        self._keep_nodes = keep_nodes
        self._origins: list[Node | None] = []  # For each call.
        self._trace = Trace()
        self._symbols = Symbols(self._trace, self._evaluate_on_host, self._capture_size if caller else None)
        # A Reference for each node, or a structure of them. Arithmetic on numbers is missing until it must be run.
        self._values: dict[Node, Any] = {}
        self._from_data: set[Node] = set()  # The numbers that depend on a tensor's contents.
        self._constants: list[Any] = []
        self._captures: list[Reference | Index] = []  # The caller's values for the last inputs.
        self._has_effects = False
        self._subgraphs: dict[GraphModule, tuple[Subgraph, Translator]] = {}
        # A graph and its subgraphs have one set of names.
        self._host_calls: dict[str, HostCall] = caller._host_calls if caller else {}
        self._numbers: Iterator[int] = caller._numbers if caller else itertools.count()

    def run(self, *, seeds_each_call: bool) -> CompiledGraph:
        self._trace.seeds_each_call = seeds_each_call
        self._add_nodes()
        return self._compiled()

    def _compiled(self) -> CompiledGraph:
        saved = self._trace.save(self._options)
        if not self._keep_nodes:
            return CompiledGraph(saved, self._constants, self._host_calls)
        subgraphs = {inner._trace.name: inner._compiled() for _, inner in self._subgraphs.values()}
        return CompiledGraph(saved, self._constants, self._host_calls, Traced(self._module, self._origins, subgraphs))

    def _add_nodes(self) -> None:
        placeholders = self._module.graph.find_nodes(op="placeholder")
        inputs = self._add_values([_example(node) for node in placeholders], are_inputs=True)
        for node, value in zip(placeholders, inputs, strict=True):
            self._trace.add_input(value)
            self._values[node] = value
        for node in self._module.graph.nodes:
            try:
                self._add_node(node)
            except Exception as error:
                raise RuntimeError(f"cupola: cannot compile {node.target} (node {node.name}): {error}") from error

    def _add_node(self, node: Node) -> None:
        if node.op == "placeholder":
            return
        args: Any = node.args
        if node.op == "output":
            self._trace.set_outputs([self._argument(leaf) for leaf in pytree.tree_leaves(args[0])])
            self._trace.saved_for_backward = _count_saved_for_backward(node)
        elif node.op == "get_attr":
            attribute = operator.attrgetter(str(node.target))(self._module)
            self._values[node] = attribute if isinstance(attribute, GraphModule) else self._add_constant(attribute)
        elif node.target is operator.getitem and isinstance(self._values.get(args[0]), list | tuple | dict):
            self._values[node] = self._values[args[0]][args[1]]
            self._from_data.add(node)
        elif _is_arithmetic(node):
            self._add_arithmetic(node)
        elif node.target is lazy_clone or host.is_in_dispatcher(node.target):
            self._add_operator_call(node)
            self._from_data.add(node)
        elif builtin := as_builtin(node):
            self._add_control_flow(node, *builtin)
            self._from_data.add(node)
        elif attention := flex.as_flex_call(node, self._module):
            self._add_flex_attention(node, attention)
            self._from_data.add(node)
        else:
            self._add_host_call(node, has_effects=True)
            self._from_data.add(node)

    def _add_arithmetic(self, node: Node) -> None:
        if any(self._depends_on_data(operand) for operand in node.all_input_nodes):
            self._from_data.add(node)
        example = _example(node)
        if isinstance(example, torch.SymInt) and not self._symbols.knows(example):
            self._add_host_call(node, has_effects=False)

    def _depends_on_data(self, node: Node) -> bool:
        return node in self._from_data and not isinstance(_example(node), torch.Tensor)

    def _add_operator_call(self, node: Node) -> None:
        op: Any = torch.ops.aten._lazy_clone.default if node.target is lazy_clone else node.target
        arguments = [self._argument(argument) for argument in _in_schema_order(op, node.args, node.kwargs)]
        results = self._add_results(node) if schema_of(op).returns else []
        self._has_effects |= _has_effects(op)
        self._trace.add_call(
            op.name(),
            arguments,
            results,
            on_host=False,
            has_effects=_has_effects(op),
            in_quant_region=quant.MARK in node.meta,
        )
        self._origins.append(node)

    def _add_control_flow(self, node: Node, builtin: str, given: list[Any]) -> None:
        bodies: list[Translator] = []

        def to_argument(leaf: Any) -> Any:
            value = self._exact(leaf)
            if not isinstance(value, GraphModule):
                return self._plain(value)
            subgraph, body = self._subgraph(value)
            bodies.append(body)
            return subgraph

        arguments = [[*map(to_argument, x)] if isinstance(x, list | tuple) else to_argument(x) for x in given]
        has_effects = any(body._has_effects for body in bodies)
        self._call_on_host(builtin, arguments, self._add_results(node), has_effects=has_effects)
        self._origins.append(node)

    def _add_flex_attention(self, node: Node, call: flex.FlexCall) -> None:
        """The eager operator runs, in strips, where lowering leaves the call as it is."""
        arguments = [*self._argument(call.tensors), self._translated(call.modify)[0], *self._argument(call.others)]
        name = f"{call.name}#{len(self._host_calls)}"
        self._host_calls[name] = self._host_call_of(node, arguments)
        self._call_on_host(name, arguments, self._add_results(node), has_effects=False)
        self._origins.append(node)

    def _subgraph(self, module: GraphModule) -> tuple[Subgraph, "Translator"]:
        if module not in self._subgraphs:
            self._subgraphs[module] = self._translated(module)
        return self._subgraphs[module]

    def _translated(self, module: GraphModule) -> tuple[Subgraph, "Translator"]:
        body = Translator(module, self._options, keep_nodes=self._keep_nodes, caller=self)
        body._trace.name = f"subgraph#{next(self._numbers)}"
        body._trace.seeds_each_call = self._trace.seeds_each_call
        body._add_nodes()
        return Subgraph(body._trace, body._captures), body

    def _capture_size(self, symbol: sympy.Symbol) -> Reference:
        assert self._caller
        self._captures.append(self._caller._symbols.index_of_symbol(symbol, self._symbols))
        value = self._trace.add_value(Kind.NUMBER, torch.int64, CPU)
        self._trace.add_input(value)
        return value

    def _add_formula(self, node: Node) -> None:
        """Raises NeedsPythonError, before it has added a call for the node, if no formula does what the node does."""
        target: Any = node.target
        if node.kwargs or getattr(target, "__module__", None) not in ARITHMETIC_MODULES:
            raise formulas.NeedsPythonError(_name_of(target))
        operands: list[Reference | Index] = []

        def to_formula(leaf: Any) -> formulas.Formula:
            if not isinstance(value := self._exact(leaf), Reference | Index):
                return formulas.literal(value)
            operands.append(value)
            return ["arg", len(operands) - 1]

        is_logic = isinstance(_example(node), bool | torch.SymBool)
        name = _name_of(target) if is_logic else BITWISE.get(target, _name_of(target))
        formula = formulas.operation(name, [*map(to_formula, pytree.tree_leaves(node.args))])
        self._call_on_host("cupola::formula", [formula, *operands], self._add_results(node), has_effects=False)
        self._origins.append(node)

    def _add_host_call(self, node: Node, *, has_effects: bool) -> None:
        if _is_arithmetic(node):
            with contextlib.suppress(formulas.NeedsPythonError):
                self._add_formula(node)
                return
        arguments: list[Any] = []
        call = self._host_call_of(node, arguments)
        name = _name_of(self._callable_of(node))
        self._call_python(name, call, arguments, self._add_results(node), has_effects=has_effects)
        self._origins.append(node)

    def _host_call_of(self, node: Node, arguments: list[Any]) -> HostCall:
        """Adds the program's values that it needs to `arguments`."""

        def to_template(leaf: Any) -> Any:
            value = self._exact(leaf)
            if isinstance(value, list | tuple | dict):
                return pytree.tree_map(to_template, value)
            if not isinstance(value, Reference | Index):
                return value
            arguments.append(value)
            return Slot(len(arguments) - 1)

        args, kwargs = map_aggregate((node.args, node.kwargs), to_template)
        return HostCall(self._callable_of(node), args, kwargs, flatten=_example(node) is not UNKNOWN)

    def _evaluate_on_host(self, expression: sympy.Expr, operands: dict[sympy.Symbol, Any]) -> Reference:
        result, values = self._trace.add_value(Kind.NUMBER, torch.int64, CPU), list(operands.values())
        try:
            formula = formulas.from_sympy(expression, {symbol: ["arg", k] for k, symbol in enumerate(operands)})
        except formulas.NeedsPythonError:
            slots = [Slot(position) for position in range(len(operands))]
            call = HostCall(host.evaluate, (expression, tuple(operands), *slots), {}, flatten=False)
            self._call_python(str(expression), call, values, [result], has_effects=False)
        else:
            self._call_on_host("cupola::formula", [["trunc", formula], *values], [result], has_effects=False)
        self._origins.append(None)
        return result

    def _call_python(
        self, name: str, call: HostCall, arguments: list[Any], results: Sequence[Reference | None], *, has_effects: bool
    ) -> None:
        name = f"python::{name}#{len(self._host_calls)}"
        self._host_calls[name] = call
        self._call_on_host(name, arguments, results, has_effects=has_effects)

    def _call_on_host(
        self, name: str, arguments: list[Any], results: Sequence[Reference | None], *, has_effects: bool
    ) -> None:
        self._has_effects |= has_effects
        self._trace.add_call(name, arguments, results, on_host=True, has_effects=has_effects)

    def _callable_of(self, node: Node) -> Any:
        if node.op == "call_module":
            return self._module.get_submodule(str(node.target))
        if flex.is_flex_call(node):
            return getattr(flex_strips, _name_of(node.target))
        return getattr(torch.Tensor, str(node.target)) if node.op == "call_method" else node.target

    def _argument(self, argument: Any) -> Any:
        """An operator's argument, with integers as Index expressions, which lowering can reason about."""
        if isinstance(argument, list | tuple):
            return [self._argument(element) for element in argument]
        value = self._folded(argument)
        return self._argument(value) if isinstance(value, list | tuple) else self._plain(value)

    def _plain(self, value: Any) -> Any:
        if value is None or isinstance(value, (Reference, Index, *PLAIN_ARGUMENTS)):
            return value
        return self._add_constant(value)

    def _folded(self, leaf: Any) -> Any:
        example = _example(leaf) if isinstance(leaf, Node) else leaf
        if isinstance(example, torch.SymInt):
            return self._symbols.index(example)
        if not isinstance(leaf, Node) or isinstance(example, bool | int | float):
            return example
        return self._computed(leaf)

    def _exact(self, leaf: Any) -> Any:
        """A host call's argument. Torch simplifies expressions as if the assertions held, so those need the numbers."""
        return self._computed(leaf) if isinstance(leaf, Node) and leaf in self._from_data else self._folded(leaf)

    def _computed(self, node: Node) -> Any:
        if node not in self._values:
            self._add_host_call(node, has_effects=False)
        return self._values[node]

    def _add_results(self, node: Node) -> list[Reference | None]:
        examples, structure = pytree.tree_flatten(_example(node))
        values = iter(self._add_values([example for example in examples if example is not None]))
        results = [None if example is None else next(values) for example in examples]
        self._values[node] = pytree.tree_unflatten(results, structure)
        return results

    def _add_constant(self, constant: Any) -> Reference:
        (value,) = self._add_values([constant if isinstance(constant, torch.Tensor) else UNKNOWN])
        if self._caller:
            self._trace.add_input(value)
            self._captures.append(self._caller._add_constant(constant))
        else:
            self._trace.add_constant(value)
            self._constants.append(constant)
        return value

    def _add_values(self, examples: Sequence[Any], *, are_inputs: bool = False) -> list[Reference]:
        types = [_type_of(example) for example in examples]
        values = [self._trace.add_value(*type_) for type_ in types]
        known = [
            (v, example) for v, example, type_ in zip(values, examples, types, strict=True) if type_[0] != Kind.OPAQUE
        ]
        self._symbols.bind(known, are_inputs=are_inputs)
        index: Callable[[Any], Index | int] = self._symbols.index
        for value, example in known:
            if isinstance(example, torch.Tensor):
                sizes, strides = list(map(index, example.shape)), list(map(index, example.stride()))
                self._trace.set_layout(value, sizes, strides, index(example.storage_offset()))
        return values


def _example(node: Node) -> Any:
    return node.meta.get("val", UNKNOWN)


def _count_saved_for_backward(output: Node) -> int:
    saved = [isinstance(role, SAVED) for role in output.meta.get("desc", ())]
    return len(saved) - saved.index(True) if any(saved) else 0


def _type_of(example: Any) -> tuple[Kind, torch.dtype, torch.device]:
    if isinstance(example, torch.Tensor):
        is_plain = example.layout == torch.strided and not (
            example.is_nested or example.is_quantized or example.is_neg() or is_zero_tensor(example)
        )
        return Kind.TENSOR if is_plain else Kind.OPAQUE, example.dtype, example.device
    for types, dtype in NUMBER_DTYPES.items():
        if isinstance(example, types):
            return Kind.NUMBER, dtype, CPU
    return Kind.OPAQUE, torch.float32, CPU


def _is_arithmetic(node: Node) -> bool:
    """Whether the node computes a number from other numbers, or from a tensor's layout."""
    if isinstance(node.target, OpOverload):
        return schema_of(node.target).name in LAYOUT_QUERIES
    operands = [_example(operand) for operand in node.all_input_nodes]
    return all(isinstance(example, (*SYMBOLIC, bool, int, float)) for example in (_example(node), *operands))


def _has_effects(op: OpOverload) -> bool:
    schema = schema_of(op)
    return schema.is_mutable or not schema.returns or op.namespace in COLLECTIVES or op in functions_with_effects


def _in_schema_order(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    parameters: list[Any] = schema_of(op).arguments
    given = [*args, *(kwargs.get(parameter.name, parameter.default_value) for parameter in parameters[len(args) :])]
    # Python callers may give one number for a list of fixed length, such as a window's height and width.
    return [
        [value] * parameter.N if parameter.N and isinstance(value, int | Node) else value
        for value, parameter in zip(given, parameters, strict=True)
    ]


def _name_of(target: Any) -> str:
    return str(getattr(target, "__name__", type(target).__name__))
