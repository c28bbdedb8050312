"""The pieces that random programs are made of.

In a template, `{x}` is a tensor and `{y}` and `{z}` are others, `{d}` and `{e}` are dims of `{x}`,
`{n}` is an int, `{k}` a small positive literal, `{f}` a float, `{s}` any number, `{c}` a condition,
`{t}` a dtype, `{l}` a list of tensors and `{like}` one more for it. A filling that eager refuses is
usually drawn again.
"""


def templates(text):
    return [item.strip() for line in text.splitlines() for item in line.split(";") if item.strip()]


ELEMENTWISE = templates("""
    {x} + {y}; {x} - {y}; {x} * {y}; {x} + {y} * {z}; {x} * {s}; {x} + {s}; {s} - {x}; -{x}
    {x} / ({y}.abs() + 1); {x} / 4; {x} // ({y}.abs() + 1); {x} % 3; {x} // {k}; {x} ** 2
    torch.add({x}, {y}, alpha={k}); torch.maximum({x}, {y}); torch.minimum({x}, {y}); {x}.abs()
    {x}.relu(); {x}.clamp(-1, {s}); {x}.floor(); {x}.sign(); {x}.tanh(); {x}.sigmoid(); {x}.sin()
    {x}.clamp(-4, 4).exp(); ({x}.abs() + 1).log(); {x}.abs().sqrt(); F.gelu({x}); F.silu({x})
    {x} > {y}; {x} <= {s}; {x} == {y}; {x} != 0; {x} & {y}; {x} ^ {y}; ~{x}; {x}.logical_not()
    torch.where({x} > 0, {y}, {z}); {x}.masked_fill({y} > 0, {k}); torch.lerp({x}, {y}, 0.25)
    {x}.to({t}); {x}.float(); {x}.type_as({y}); {x}.clone(); {x}.contiguous(); {x} * 1; {x} + 0
    {x} if {c} else {y}; torch.zeros_like({x}); torch.full_like({x}, {k}); {x}.new_ones({y}.shape)
    {x}.tril(); {x}.triu({k} - 2); {x}.flip({d}); {x}.roll({n}, {d}); {x}.cumsum({d})
    {x}.softmax({d}); {x}.log_softmax({d}); F.layer_norm({x}, {x}.shape[-1:])
    F.normalize({x}, dim={d}); {x} - {x}.mean({d}, keepdim=True); {x} * {x}.amax({d}, True)
    {x} + torch.arange({x}.size(-1)); {x}.sort(dim={d}, stable=True)[0]
""")

VIEWS = templates("""
    {x}.transpose({d}, {e}); {x}.t(); {x}.movedim({d}, {e}); {x}.unsqueeze({d}); {x}.squeeze({d})
    {x}[0]; {x}[-1]; {x}[{n} % {x}.size(0)]; {x}[:, 0]; {x}[..., -1]; {x}[None]; {x}[..., None]
    {x}[1:]; {x}[:-1]; {x}[::2]; {x}[..., 1::{k}]; {x}[:, :{k}]; {x}[{n}:]; {x}[..., :{n}]
    {x}.select({d}, {n} % {x}.size({d})); {x}.narrow({d}, 0, {x}.size({d}) // 2); {x}.detach()
    {x}.flatten(); {x}.flatten(1); {x}.reshape(-1); {x}.view(-1); {x}.reshape({x}.size({d}), -1)
    {x}.reshape({y}.shape); {x}.reshape(-1, 2); {x}.expand_as({y}); {x}.diagonal(); {x}
    {x}.unsqueeze(0).expand({k}, *{x}.shape); {x}.chunk(2, {d})[0]; {x}.split({k}, {d})[-1]
    {x}.unbind({d})[0]; {x}.unfold({d}, 2, 2); bumped({x}); either({c}, {x}, {y})
""")

REDUCTIONS = templates("""
    {x}.sum(); {x}.sum({d}); {x}.sum({d}, keepdim=True); {x}.sum(({d}, {e})); {x}.mean({d})
    {x}.mean(); {x}.amax({d}); {x}.amin({d}, keepdim=True); {x}.max(); {x}.max({d})[0]
    {x}.min({d}).indices; {x}.argmax({d}); {x}.argmin(); {x}.any({d}); ({x} > 0).all({d})
    ({x} * {y}).sum({d}); ({x} > {s}).sum({d}); {x}.var({d}, correction=0); {x}.logsumexp({d})
    {x}.norm(dim={d}); {x}.sign().prod({d}); {x}.argsort(dim={d}, stable=True)
    {x}.topk(1, {d}).values; {x} @ {y}; {x} @ {x}.mT; {x}.mT @ {y}; F.linear({x}, {y})
    F.linear({x}, {y}, {z}); ({x} @ {y} + {z}).relu(); ({x} @ {y}.mT).softmax(-1) @ {y}
    ({x} @ {y}.mT).relu() @ {y}; F.conv1d({x}, {y}.mT[..., None].expand(-1, -1, 3), padding=1)
    F.conv2d({x}[None, None], {y}[None, None, :2, :3], stride={k}); F.max_pool1d({x}, 2)
    F.conv2d({x}, torch.stack([{x}[:, :2, :2], {x}[:, -2:, -2:]]), padding=1)
    F.avg_pool2d({x}[None], 2, ceil_mode=True)
""")

REARRANGEMENTS = templates("""
    torch.cat([{x}, {y}], {d}); torch.cat([{x}, {x} * 2, {y}], {d}); torch.stack([{x}, {y}], {d})
    torch.cat([{x}[1:], {x}[:1]]); torch.cat({l}); torch.stack({l}); torch.cat({l}, -1)
    {l}[-1]; {l}[0]; {l}[{n} % len({l})]; F.pad({x}, (1, {k})); {x}.repeat_interleave(2, {d})
    {x}[{x} > 0]; {x}[{y} > {s}]; {x}.nonzero(); {x}.masked_select({y} < 1)
    {x}[{y}.long() % {x}.size(0)]; {x}[..., {y}.long().flatten()[:5] % {x}.size(-1)]
    {x}.index_select({d}, {y}.long().flatten()[:9] % {x}.size({d}))
    {x}.gather({d}, {y}.long() % {x}.size({d})); {x}.gather({d}, {x}.argmax({d}, keepdim=True))
    {x}.scatter_add({d}, {y}.long() % {x}.size({d}), {z}); {x}[{y}.long()]
    torch.arange({n} % 9); torch.zeros({x}.size({d}), {k}); torch.full(({k},), {s})
    torch.tensor([{f}, 2.0]); torch.tensor({n}); torch.eye({x}.size({d}) % 9)
""")

# These keep the dtype and rank of `{x}`, and bound its growth when a loop repeats them.
RESIZINGS = templates("""
    {x}[1:]; {x}[::2]; {x}[..., :-1]; torch.cat([{x}, {x}[:1] * 2]); {x}.transpose({d}, {e})
    torch.cat([{x}[..., -1:], {x}], -1); {x}[{x} > 0]; {x}[:{n}]
""")

SIZED_BY_DATA = templates("""
    {x}[:int(({y} > 0).sum()) % 3]; {x}[..., :int({y}.argmax()) % 3]; {x}[int({y}.argmin()) % 3:]
    {x}.narrow({d}, 0, int(({y} > 0).sum()) % ({x}.size({d}) + 1)); {x}[:, ({x} > 0).any(0)]
    {x}[({x} > 1).any(-1)]; {x}.index_select({d}, ({y}.flatten()[:2] > 0).nonzero()[:, 0] * 0)
    {x}[:1] if {y}.sum() > 0 else {x}; {x} if {y}.sum() > 0 else {x}[..., :0]
    {x}.sum({d}, keepdim=True) if ({y} > 1).any() else {x}
""")

UPDATES = templates("""
    {x}.add_({y}); {x}.mul_({s}); {x}.sub_({y}, alpha=2); {x}.copy_({y}); {x}.zero_(); {x}.neg_()
    {x}.fill_({s}); {x}.relu_(); {x}.clamp_(-2, 2); {x}.tanh_(); {x}.masked_fill_({y} > 0, {k})
    {x}.add_(1); {x}.copy_({x}.flip({d})); {x}.mul_({x}); {x}.add_({x}.sum({d}, keepdim=True))
    {x}[0] = {y}; {x}[-1] = {s}; {x}[{n} % {x}.size(0)] = {y}; {x}[{n} % {x}.size(0)] += {y}
    {x}[1:] = {x}[:-1].clone(); {x}[1:] = {x}[:-1]; {x}[::2] *= 2; {x}[..., 0] = {y}[..., -1]
    {x}[:, 1:] += {y}[:, :-1]; {x}[{x} > 0] = {s}; {x}[{y}.long() % {x}.size(0)] = {k}
    {x}[{n}] = 1; {x}[...] = {x} * {y}; {x}[0] = {x}[-1]; {x}.transpose({d}, {e})[0].add_(1)
    {x}.diagonal().zero_(); {x}.reshape(-1)[:{k}] = 2; {x}.contiguous().add_(1); {l}[0].add_(1)
    {x}.scatter_add_({d}, {y}.long() % {x}.size({d}), {z}); torch.add({x}, {x}, out={x})
    {x}.index_add_(0, torch.arange({y}.size(0)) % {x}.size(0), {y}); {x} += {y}; {x} *= {s}
    bumped({x}[1:]); {x}[1:].add_(1); {x}[..., :-1].mul_(2); {x}.mT.mul_({x}.mT); {x}[0].add_(10)
""")

# Each makes new memory of the shape of `{x}`, cheaply enough that fusion would like to put it off.
READS = templates("""
    {x} * 3; {x} + {s}; {x} * {y}; {x} - {y}; {x}.clone(); {x}.flip({d}) * 2; {x}.abs()
    {x} + {x}.sum({d}, keepdim=True); {x}.cumsum({d}); torch.cat([{x}[1:], {x}[:1]])
    torch.where({x} > 0, {x}, {y}); {x} + {x}[0]; {x} @ {x}.mT @ {x}
""")

ALIASINGS = (*["choice", "swap", "list", "view"] * 4, *["attribute"] * 3, "dict", "python")

# Only the running program can tell what these are.
DATA_CONDITIONS = templates("""
    {x}.sum() > 0; {x}.flatten()[0] > 0; ({x} > 1).any(); {x}.sum() != 99; int({x}.argmax()) % 2
""")
DATA_RANGES = templates("range(int(({x} > 0).sum()) % 4); range(1 + int({x}.argmax()) % 3)")

LIST_UPDATES = templates("""
    {l}.append({l}[-1] * 2); {l}.append({l}[0] + {x}.sum().to({l}[0].dtype)); {l}.append({like})
    {l}.append({like}); {l}.insert({n}, {like}); {l}[{n} % len({l})] = {like}; {l}[0] = {like}
    {l}.extend([{like}, {l}[0]]); {l}.append({l}.pop(0)); grow({l}, 4); {l}.reverse()
""")

INTS = templates("""
    ({n} + {n}) % 11; ({n} * {n}) % 7; {n} - {k}; {n} // {k}; 7 // {n}; -{n}; abs({n}); len({l})
    min({n}, {n}); max({n}, 1); {n} & 3; {x}.size({d}) % 13; {x}.numel() % 5; {x}.dim()
    int(({x} > 0).sum()) % 9; int({x}.argmax()) % 8; {n} if {c} else {n}; round({f}) % 6; int({c})
""")

FLOATS = templates("""
    {f} * 0.5; {f} - {f}; {n} / 4; {f} % 2; {f} // 0.5 % 4; max({f}, 0.5); math.sqrt(abs({f}))
    float({x}.sum().clamp(-3, 3)); {x}.flatten()[0].float().clamp(-3, 3).item(); float({n})
""")

CONDITIONS = templates("""
    {n} > {k}; {n} % 2 == 0; {n} != {n}; {f} < {f}; {x}.size({d}) > {k}; {x}.numel() == 0
    bool({x}.sum() > 0); {x}.sum() > {y}.sum(); ({x} > 1).any(); float({x}.sum()) < {f}
    {x}.is_contiguous(); {x}.shape == {y}.shape; len({l}) > 2; {x} is {y}
    {c} and {c}; {c} or {c}; not ({c})
""")

ROWS = templates("{x}[:7]; {x}[:7]; {x}[:9].split({k}); {x}[..., :7].unbind(-1); list({x}[:7])")

RANGES = templates("""
    range({k}); range(6); range(20); range({n} % 8); range(min({x}.size({d}), 9)); range({n}, 5)
    range(5, {n} % 4, -2); range(int(({x} > 0).sum()) % 6); range(min(len({l}), 5))
    reversed(range({n} % 6))
""")
