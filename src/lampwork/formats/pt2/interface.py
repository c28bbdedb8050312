"""What the program of a `.pt2` file takes and gives."""

from __future__ import annotations

import json
from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import replace

from lampwork.formats import classes
from lampwork.formats.lamp.graphs import Json, names, typed
from lampwork.formats.nesting import DEEPEST_NESTING
from lampwork.formats.pt2.schema import chosen, constant
from lampwork.formats.pt2.weights import MODULE
from lampwork.frontend.exported.constraints import Constraints, Dynamic, Expected, Sizes
from lampwork.frontend.exported.forward import Forward, Interface
from lampwork.frontend.exported.trees import Form, Tree, fields_in, is_plain_dataclass
from lampwork.hosts.torch.loaded import is_torch_loaded
from lampwork.ir.graph import Graph

_SEQUENCES = {
    "builtins.tuple": Form.TUPLE, "builtins.list": Form.LIST, "torch.Size": Form.SIZE,
    "collections.deque": Form.LIST, "torch.fx.immutable_collections.immutable_list": Form.LIST,
}  # fmt: skip
_MAPPINGS = {
    "builtins.dict": dict,
    "collections.OrderedDict": OrderedDict,
    "torch.fx.immutable_collections.immutable_dict": dict,
}


def forward_of(program: Json, body: Graph) -> Forward:
    module = program["graph_module"]
    signature = module["module_call_graph"][0]["signature"]
    records = module.get("treespec_namedtuple_fields", {})
    takes, gives, saved_gives = (
        _Trees(records, has_real_classes).read(signature[key])
        for key, has_real_classes in (("in_spec", False), ("out_spec", True), ("out_spec", False))
    )
    if _leaf_count(gives) != len(body.outputs[0].node.inputs):
        raise ValueError("it is malformed: its graph does not give the results that it declares")
    parameters = names(signature.get("forward_arg_names") or [])
    return Forward(Interface(takes, gives, parameters, _constraints(program)), body, saved_gives)


def _leaf_count(tree: Tree) -> int:
    return 1 if tree.form is Form.LEAF else sum(map(_leaf_count, tree.children))


class _Trees:
    def __init__(self, records: Json, has_real_classes: bool) -> None:
        """A real class is one that the caller has registered with torch. No code of it is run."""
        self._records, self._has_real_classes = records, has_real_classes

    def read(self, text: str) -> Tree:
        _version, spec = json.loads(text)
        return self._tree(spec, 0)

    def _tree(self, spec: Json, depth: int) -> Tree:
        if depth > DEEPEST_NESTING:
            raise ValueError(f"its data nests more than {DEEPEST_NESTING} deep")
        if spec["type"] is None:
            return Tree(Form.LEAF)
        name, context = typed(spec["type"], str), spec["context"]
        children = [self._tree(child, depth + 1) for child in spec["children_spec"]]
        if name in _SEQUENCES:
            return Tree(_SEQUENCES[name], children)
        if name in _MAPPINGS:
            return Tree(Form.DICT, children, _keys(json.loads(context)), _MAPPINGS[name])
        if name == "collections.defaultdict":
            return Tree(Form.DICT, children, _keys(context["dict_context"]))
        if name == "collections.namedtuple":
            keys = names(self._records[context]["field_names"])
            return self._with_class(Tree(Form.RECORD, children, keys), context)
        if fields := fields_in(_decoded(context), len(children)):
            return self._with_class(Tree(Form.OBJECT, children, fields[0], absent=fields[1]), name)
        return Tree(Form.TUPLE, children)

    def _with_class(self, tree: Tree, name: str) -> Tree:
        fields = names([*tree.keys, *tree.absent])
        if self._has_real_classes and is_torch_loaded():
            from lampwork.hosts.torch.pytrees import registered_class

            cls = registered_class(name)
            if cls and (getattr(cls, "_fields", None) == fields or is_plain_dataclass(cls, fields)):
                return replace(tree, cls=cls)
        return replace(tree, cls=classes.record_class(name.rpartition(".")[2], MODULE, fields))


def _decoded(context: Json) -> Json:
    """A class may have its own way to write this, which need not be JSON."""
    try:
        return json.loads(context) if isinstance(context, str) else context
    except ValueError:
        return None


def _keys(keys: Json) -> list[Hashable]:
    if any(isinstance(key, list | dict) for key in typed(keys, list)):
        raise ValueError("a dict among its arguments or results has a tuple or an enum for a key")
    return [*keys]


def _constraints(program: Json) -> Constraints:
    module = program["graph_module"]
    specs = map(chosen, module["signature"]["input_specs"])
    leaves = [
        _expected(module["graph"], *chosen(spec["arg" if kind == "user_input" else "value"]))
        for kind, spec in specs
        if kind in ("user_input", "constant_input")
    ]
    ranges = {
        Dynamic.parse(text): (_bound(limits["min_val"]), _bound(limits["max_val"]))
        for text, limits in program["range_constraints"].items()
    }
    return Constraints(leaves, ranges, names(program.get("guards_code", [])))


def _bound(limit: Json) -> int | None:
    return None if limit is None else typed(limit, int)


def _expected(graph: Json, tag: str, content: Json) -> Expected:
    if tag == "as_tensor":
        return Sizes([*map(_size, graph["tensor_values"][content["name"]]["sizes"])])
    if tag == "as_sym_int":
        return _size(graph["sym_int_values"][content["as_name"]])
    expected: Expected = constant(tag, content)
    return expected


def _size(size: Json) -> int | Dynamic | None:
    tag, content = chosen(size)
    return typed(content, int) if tag == "as_int" else Dynamic.parse(content["expr_str"])
