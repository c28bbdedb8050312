import pytest
import torch
from torch.testing import assert_close

import lampwork as lw

transformers = pytest.importorskip("transformers")


@pytest.fixture(autouse=True)
def seeded_without_grad():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.mark.slow
def test_bert_with_a_mask_returns_its_output_class():
    sizes = {"hidden_size": 8, "num_attention_heads": 2, "intermediate_size": 8, "vocab_size": 9}
    model = transformers.BertModel(transformers.BertConfig(num_hidden_layers=1, **sizes)).eval()
    ids = torch.randint(9, (1, 4))
    example = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    traced = lw.freeze(lw.trace(model, example_kwarg_inputs=example))
    mask = torch.tensor([[1, 1, 1], [1, 1, 0]])
    inputs = {"input_ids": torch.randint(9, (2, 3)), "attention_mask": mask}
    result, expected = traced(**inputs), model(**inputs)
    assert type(result) is type(expected) and result.attentions is None
    assert result[0] is result.last_hidden_state
    assert_close(result, expected)
    assert lw.explain(traced, **inputs).fallbacks == []


@pytest.mark.slow
def test_gpt2_decodes_with_its_cache():
    config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=9)
    model, ids = transformers.GPT2LMHeadModel(config).eval(), torch.randint(9, (1, 9))
    traced = lw.trace(model, ids[:, :3])
    assert lw.explain(traced, ids[:, :3]).fallbacks == []
    ours, theirs = traced(ids[:, :3]).past_key_values, model(ids[:, :3]).past_key_values
    graphs = set()
    for token in ids[:, 3:].split(1, dim=1):
        result = traced(token, past_key_values=ours)
        assert_close(result.logits, model(token, past_key_values=theirs).logits)
        assert result.past_key_values is ours
        graphs.add(traced.executor_for([token], {"past_key_values": ours})[0].graph)
    assert len(graphs) == 1
    assert lw.explain(traced, token, past_key_values=ours).fallbacks == []
    assert_close(ours.layers[0].keys, theirs.layers[0].keys)


@pytest.mark.slow
def test_generate_runs_a_frozen_forward():
    sizes = {"hidden_size": 8, "num_attention_heads": 2, "intermediate_size": 8, "vocab_size": 32}
    config = transformers.LlamaConfig(
        num_hidden_layers=1, initializer_range=0.5, eos_token_id=None, **sizes
    )
    model, ids = transformers.LlamaForCausalLM(config).eval(), torch.randint(32, (1, 3))
    expected = model.generate(ids, max_new_tokens=5)
    model.forward = lw.freeze(lw.trace(model, ids)).forward
    model.lm_head.weight.zero_()
    calls = []
    model.register_forward_pre_hook(lambda _, __, named: calls.append(named), with_kwargs=True)
    assert_close(model.generate(ids, max_new_tokens=5), expected)
    assert calls[0]["logits_to_keep"] == 1
    assert lw.explain(model.forward, **calls[-1]).fallbacks == []
