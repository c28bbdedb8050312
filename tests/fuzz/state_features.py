"""The kinds of state that `state.py` gives a module: how each is set up, read and changed.

In a change, `m` is the module, `<f>` a float, `<i>` a small int, `<b>` a bool and `<v>` a vector.
"""

from dataclasses import dataclass
from enum import IntEnum, auto


class Reach(IntEnum):
    VALUE = auto()  # An attribute is assigned, or a tensor changed.
    CONTENTS = auto()  # A container or an object is changed in place.
    STRUCTURE = auto()  # A submodule, a hook or a method is replaced, or an attribute's type.
    SHARED = auto()  # A global or a class is changed.


@dataclass(frozen=True)
class Feature:
    reads: list[str]
    changes: list[tuple[Reach, str]]
    in_init: str = ""
    in_class: str = ""
    in_base: str = ""
    in_globals: str = ""


def feature(reads, value="", contents="", structure="", shared="", **setup):
    def split(text):
        return [
            item.strip() for line in text.splitlines() for item in line.split(";;") if item.strip()
        ]

    texts = zip(Reach, (value, contents, structure, shared), strict=True)
    changes = [(reach, change) for reach, text in texts for change in split(text)]
    return Feature(split(reads), changes, **setup)


PRELUDE = """\
import collections, types
from torch import nn
import torch.nn.functional as F
from torch.nn.utils import parametrizations, prune
def doubled(module, args, result): return result * 2
def shifted(module, args): return args[0] + 1
def plus_one(x): return x + 1
def negated(x): return -x
def scaling(by):
    def scaled(x): return x * by
    return scaled
def tripled(self, x): return x * 3
"""

FEATURES = {
    "number": feature(
        "x = x * self.scale ;; x = x + (1.0 if self.scale > 1 else self.scale)",
        value="m.scale = <f> ;; m.scale += 1.0",
        structure="m.scale = <i> ;; m.scale = torch.tensor(<f>) ;; vars(m)['scale'] = <f>",
        in_init="self.scale = 2.0",
    ),
    "count": feature(
        "for _ in range(self.steps): x = x * 0.5 + 1 ;; x = x.roll(self.steps, 1)",
        value="m.steps = <i>",
        in_init="self.steps = 1",
    ),
    "flag": feature(
        "x = x.relu() if self.flag else -x ;; x = x + 1 if self.mode == 'add' else x * 2",
        value="m.flag = <b> ;; m.mode = 'add' ;; m.mode = 'scale'",
        in_init="self.flag = True\nself.mode = 'add'",
    ),
    "counter": feature(
        """self.calls += 1; x = x + self.calls
        self.last = self.last + x.detach()[0]; x = x * self.last""",
        value="m.calls = <i> ;; m.last = <v> ;; m.last.zero_()",
        in_init="self.calls = 0\nself.last = torch.ones(3)",
    ),
    "optional": feature(
        "x = x if self.mask is None else x * self.mask ;; x = x + getattr(self, 'extra', 0.5)",
        structure="m.mask = <v> ;; m.mask = None ;; m.extra = <f> ;; m.extra = 0; del m.extra",
        in_init="self.mask = None",
    ),
    "parameter": feature(
        "x = x * self.gain ;; x = x + self.gain.exp() ;; x = x * self.gain.shape[0] + self.gain",
        value="""m.gain.mul_(<f>) ;; m.gain.data.add_(<f>) ;; m.gain.data = <v> ;; m.gain[1] = <f>
            m.gain = nn.Parameter(<v>) ;; m.gain.data = torch.tensor([<f>]).repeat(6)[::2]
            m.gain.detach().numpy()[0] = <f>""",
        structure="""m.load_state_dict({'gain': <v>}, strict=False, assign=<b>)
            m.gain.requires_grad_(<b>) ;; m._parameters['gain'] = nn.Parameter(<v>)
            torch.utils.swap_tensors(m.gain, nn.Parameter(<v>))""",
        in_init="self.gain = nn.Parameter(torch.randn(3))",
    ),
    "buffer": feature(
        "x = x + self.level ;; self.level.mul_(0.5).add_(x.detach()[0]); x = x + self.level",
        value="m.level = <v> ;; m.level.fill_(<f>) ;; m.level.data = <v> ;; m.level += 1",
        structure="m.register_buffer('level', <v>) ;; m.level.set_(<v>)",
        in_init="self.register_buffer('level', torch.randn(3))",
    ),
    "layer": feature(
        "x = self.layer(x) ;; x = x + self.layer(self.layer(x))",
        value="""m.layer.bias.data.mul_(<f>) ;; [p.data.mul_(<f>) for p in m.layer.parameters()]
            m.layer.bias = nn.Parameter(<v>)
            m.load_state_dict({k: v * 2 for k, v in m.state_dict().items()})""",
        structure="""m.layer = nn.Linear(3, 3) ;; m.layer.register_forward_hook(doubled)
            m.layer.register_forward_pre_hook(shifted) ;; m.layer._forward_hooks.clear()
            m.layer.forward = plus_one ;; m.layer.register_forward_hook(doubled).remove()
            m.layer = parametrizations.weight_norm(nn.Linear(3, 3))
            m.layer = nn.Linear(3, 3); prune.l1_unstructured(m.layer, 'weight', 0.5)""",
        in_init="self.layer = nn.Linear(3, 3)",
    ),
    "tied": feature(
        "x = self.first(x) + self.second(x * 2)",
        value="""m.second.weight = m.first.weight ;; m.first.weight.mul_(<f>)
            m.second.weight = nn.Parameter(torch.eye(3) * <f>)""",
        structure="m.second = m.first ;; m.first, m.second = m.second, m.first",
        in_init="self.first, self.second = nn.Linear(3, 3), nn.Linear(3, 3)",
    ),
    "stack": feature(
        "x = self.stack(x) ;; for part in self.stack: x = x + part(x)",
        structure="""m.stack.append(nn.Tanh()) ;; m.stack[0] = nn.Linear(3, 3)
            m.stack.insert(0, nn.LeakyReLU(<f>)) ;; m.stack.append(nn.ELU()); del m.stack[0]
            m.stack[-1].register_forward_hook(doubled) ;; m.stack[0].negative_slope = <f>""",
        in_init="self.stack = nn.Sequential(nn.LeakyReLU(), nn.Linear(3, 3))",
    ),
    "mode": feature(
        "x = self.norm(x) ;; x = self.drop(x) ;; x = x + 1 if self.training else x",
        value="""m.train(<b>) ;; m.train() ;; m.norm.train(<b>) ;; m.drop.training = <b>
            m.norm.running_mean.add_(<f>) ;; m.norm.running_var = <v>.abs()""",
        structure="m.drop.p = <i> / 4 ;; m.norm.eps = abs(<f>) ;; m.norm.momentum = None",
        in_init="self.norm, self.drop = nn.BatchNorm1d(3, eps=0.5), nn.Dropout(0.5)",
    ),
    "recurrent": feature(
        "x = self.gru(x)[0]",
        value="m.gru.weight_hh_l0.mul_(<f>) ;; m.gru.bias_ih_l0.data = torch.full([9], <f>)",
        structure="""m.gru.weight_ih_l0 = nn.Parameter(torch.full([9, 3], <f>))
            m.gru.load_state_dict(nn.GRU(3, 3).state_dict(), assign=True)""",
        in_init="self.gru = nn.GRU(3, 3)",
    ),
    "list": feature(
        "for item in self.items: x = x * item ;; x = x + self.items[-1] * len(self.items)",
        value="m.items = [<f>, <f>]",
        contents="""m.items.append(<f>) ;; m.items[-1] = <f> ;; m.items.reverse()
            m.items[1:] = []""",
        in_init="self.items = [0.5, 2.0]",
    ),
    "dict": feature(
        """x = x * self.table['a'] ;; x = x + self.table['b'] if 'b' in self.table else x
        for item in self.table.values(): x = x * 2 + item""",
        value="m.table = {'a': <v>}",
        contents="""m.table['a'] = <v> ;; m.table['b'] = <v> ;; m.table.pop('b', None)
            m.table['a'].mul_(<f>) ;; m.table['a'] = m.table.pop('a')""",
        in_init="self.table = {'a': torch.randn(3)}",
    ),
    "collections": feature(
        """x = x + self.recent[-1] * len(self.recent) ;; x = x + 1 if 2 in self.seen else x
        x = x * self.nested['rows'][0][1] ;; x = x + sum(self.recent)""",
        contents="m.nested['rows'][0][1] = <f> ;; m.nested['rows'].insert(0, [0, <f>])",
        structure="m.recent.append(<f>) ;; m.recent.rotate() ;; m.seen.add(2) ;; m.seen.discard(2)",
        in_init="self.recent, self.seen = collections.deque([1.0], 2), {1}\n"
        "self.nested = {'rows': [[1.0, 2.0]]}",
    ),
    "object": feature(
        "x = x * self.config.rate ;; x = self.config.applied(x)",
        contents="m.config.rate = <f>",
        structure="m.config = Config()",
        shared="Config.offset = <f>",
        in_init="self.config = Config()",
        in_globals="class Config:\n    offset = 1.0\n    def __init__(self): self.rate = 0.5\n"
        "    def applied(self, x): return x * self.rate + self.offset",
    ),
    "function": feature(
        "x = self.activation(x)",
        structure="""m.activation = torch.sin ;; m.activation = F.gelu ;; m.activation = negated
            m.activation = scaling(<f>)""",
        in_init="self.activation = torch.tanh",
    ),
    "class": feature(
        "x = x * self.GAIN ;; x = x + type(self).GAIN ;; x = x * Base.SIZES[0] ;; x = self.step(x)",
        structure="m.GAIN = <f> ;; m.step = negated",
        shared="Base.GAIN = <f> ;; Model.GAIN = <f> ;; Base.SIZES[0] = <i> ;; Base.step = tripled",
        in_base="GAIN = 2.0\nSIZES = [2]\ndef step(self, x): return x + self.GAIN",
    ),
    "global": feature(
        """x = x * RATE ;; x = x + SHIFT ;; x = x * OPTIONS['rate'] ;; x = x * self.rate
        x = self.inherited(x) ;; x = helper(x) ;; x = x * settings.rate""",
        shared="""RATE = <f> ;; RATE = <f> ;; SHIFT = <v> ;; SHIFT.mul_(<f>)
            OPTIONS['rate'] = <f> ;; helper = negated ;; settings.rate = <f>""",
        in_globals="RATE, SHIFT, OPTIONS = 0.5, torch.randn(3), {'rate': 2.0}\n"
        "settings = types.SimpleNamespace(rate=1.5)\ndef helper(x): return x + RATE",
        in_base="def inherited(self, x): return x - RATE",
        in_class="@property\ndef rate(self): return RATE * 2\n"
        "def inherited(self, x): return super().inherited(x) * 2",
    ),
}
