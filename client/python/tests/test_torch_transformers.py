"""Our attention in the models of transformers, against their own."""

from functools import partial

import pytest

import kernelserve
from support import needs

torch = needs("torch")
transformers = needs("transformers")
assert_close = partial(torch.testing.assert_close, rtol=1e-3, atol=1e-3)

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SIZES = {"vocab_size": 97, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
MODELS = {
    "mistral": SIZES | {"sliding_window": 3},
    "gemma2": SIZES | {"sliding_window": 3, "attn_logit_softcapping": 0.5},
    "bert": SIZES,
    "t5": {"vocab_size": 97, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 1, "num_heads": 4},
}


@pytest.fixture(autouse=True)
def _registered(ks):
    kernelserve.torch.register_attention()


def make(family, implementation, **fields):
    config = transformers.AutoConfig.for_model(family, **(MODELS.get(family, SIZES) | fields))
    model = transformers.AutoModel.from_config(config, attn_implementation=implementation)
    generator = torch.Generator().manual_seed(0)
    # The usual initial weights are so small that attention would hardly matter.
    for key, weight in model.named_parameters():
        weight.data.normal_("norm" in key.lower(), 0.25, generator=generator)
    return model.eval()


@pytest.mark.parametrize("family", MODELS)
@pytest.mark.parametrize("padding", [0, 2])
@torch.no_grad()
def test_masks_windows_caps_and_biases(sent, family, padding):
    ids, mask = torch.arange(14).view(2, 7) + 3, torch.arange(7) >= torch.tensor([[0], [padding]])
    given = {"decoder_input_ids": ids} if family == "t5" else {}
    ours, theirs = (make(family, name)(ids, mask, **given)[0] for name in ("kernelserve", "eager"))
    assert_close(ours[mask], theirs[mask])
    assert [run.steps[0].op for run in sent["Run"]] == ["attention"] * (3 if given else 2)


def test_a_compiled_model_trains():
    ids, models = (
        torch.arange(14).view(2, 7) + 3,
        [make("llama", n) for n in ("kernelserve", "eager")],
    )
    compiled = torch.compile(models[0], fullgraph=True, backend="aot_eager")
    for model in (compiled, models[1]):
        model(ids, use_cache=False)[0].sin().sum().backward()
    assert_close(*([weight.grad for weight in model.parameters()] for model in models))


def test_what_would_be_ignored_is_refused():
    ids = torch.arange(7)[None]
    with pytest.raises(kernelserve.Unimplemented, match=r"dropout is 0\.1"):
        make("llama", "kernelserve", attention_dropout=0.1).train()(ids)
    with pytest.raises(kernelserve.Unimplemented, match="s_aux"):
        make("gpt_oss", "kernelserve", num_local_experts=4)(ids)


def test_a_real_model_generates_the_same_tokens(sent):
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL, padding_side="left")
    except OSError as error:
        pytest.skip(f"needs {SMOL} from the Hugging Face hub: {error}")
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    prompts = ["The capital of France is", "One, two,"]
    padded, lone = (tokenizer(p, padding=True, return_tensors="pt") for p in (prompts, prompts[:1]))
    options = {"max_new_tokens": 3, "do_sample": False, "output_logits": True}
    generate = partial(model.generate, **options, return_dict_in_generate=True)
    expected = generate(**padded)
    model.set_attn_implementation("kernelserve")
    for given in (padded, lone):
        actual, rows = generate(**given), slice(len(given["input_ids"]))
        assert torch.equal(actual.sequences, expected.sequences[rows])
        assert_close(list(actual.logits), [logits[rows] for logits in expected.logits])
    assert "Paris" in tokenizer.decode(actual.sequences[0])
    assert [run.steps[0].op for run in sent["Run"]] == ["attention"] * 2 * 3 * 30
