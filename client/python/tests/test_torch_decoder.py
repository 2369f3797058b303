"""Decoder's greedy tokens against transformers'."""

import json

import numpy as np
import pytest

from kernelserve.models import Decoder, config, rotary
from support import PACKAGE, needs, python

torch = needs("torch")
transformers = needs("transformers")

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SIZES = {"vocab_size": 97, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 512}
STRETCH = {"factor": 8.0, "original_max_position_embeddings": 64, "rope_theta": 500.0}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **STRETCH}
YARN = {"rope_type": "yarn", **STRETCH}
LINEAR = {"rope_type": "linear", "factor": 4.0, "rope_theta": 500.0}
WINDOWED = {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1}
MODELS = {
    "llama": ("llama", {}),
    "tied, with biases": (
        "llama",
        {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True},
    ),
    "llama3 rope": ("llama", {"rope_parameters": LLAMA3}),
    "linear rope": ("llama", {"rope_parameters": LINEAR, "hidden_act": "gelu"}),
    "mistral": ("mistral", {"sliding_window": 5, "head_dim": 24}),
    "qwen2": ("qwen2", WINDOWED),
    "qwen3 with yarn": ("qwen3", {"head_dim": 32, "rope_parameters": YARN}),
}
# The longest crosses from the first page to the second as it is decoded.
PROMPTS = [np.random.default_rng(n).integers(3, 97, n).tolist() for n in (7, 1, 250, 20)]


def make(folder, name, **saving):
    family, fields = MODELS[name]
    fields = json.loads(json.dumps(SIZES | fields))  # transformers changes what it is given.
    made = transformers.AutoConfig.for_model(family, **fields, eos_token_id=None)
    model = transformers.AutoModelForCausalLM.from_config(made).eval()
    generator = torch.Generator().manual_seed(0)
    # The usual initial weights are so small that attention would hardly matter.
    for key, weight in model.named_parameters():
        weight.data.normal_("norm" in key, 0.25, generator=generator)
    model.save_pretrained(folder, **saving)
    return model


def greedy(model, prompts, count):
    """One prompt at a time, so that no padding is involved."""
    options = {"max_new_tokens": count, "do_sample": False, "pad_token_id": 0}
    results = []
    for prompt in prompts:
        ids = torch.tensor([prompt])
        made = model.generate(ids, attention_mask=torch.ones_like(ids), **options)
        results.append(made[0, len(prompt) :].tolist())
    return results


def load(folder, ks, **options):
    return Decoder.from_pretrained(folder, client=ks, batch=4, capacity=300, **options)


@pytest.mark.parametrize("name", MODELS)
def test_greedy_tokens_are_transformers(ks, tmp_path, name):
    expected = greedy(make(tmp_path, name), PROMPTS, 12)
    assert len({token for ids in expected for token in ids}) > 8
    model = load(tmp_path, ks)
    assert model.generate(PROMPTS, max_new_tokens=12) == expected
    assert model.generate(PROMPTS[3:], max_new_tokens=12) == expected[3:]


@pytest.mark.parametrize("name", ["llama3 rope", "linear rope", "qwen2", "qwen3 with yarn"])
def test_a_sharded_folder_as_version_4_saved_it(ks, tmp_path, name):
    expected = greedy(make(tmp_path, name, max_shard_size="60KB"), PROMPTS[2:], 6)
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    fields = json.loads((tmp_path / "config.json").read_text())
    rope = fields.pop("rope_parameters")
    fields.pop("layer_types", None)
    fields["rope_theta"], rope["type"] = rope.pop("rope_theta"), rope.pop("rope_type")
    fields["rope_scaling"] = None if rope["type"] == "default" else rope
    (tmp_path / "config.json").write_text(json.dumps(fields), "utf-8-sig")
    assert load(tmp_path, ks).generate(PROMPTS[2:], max_new_tokens=6) == expected


@pytest.mark.parametrize(
    "rope",
    [
        LLAMA3,
        YARN | {"beta_fast": 8.0, "beta_slow": 2.0, "truncate": False},
        YARN | {"attention_factor": 1.5},
        YARN | {"mscale": 0.7, "mscale_all_dim": 1.1},
    ],
)
def test_the_angles_are_transformers(rope):
    made = transformers.LlamaConfig(**SIZES, head_dim=64, rope_parameters=dict(rope))
    embedding = transformers.models.llama.modeling_llama.LlamaRotaryEmbedding(made)
    cos, sin = embedding(torch.zeros(1), torch.arange(300)[None])
    ours = rotary.cos_sin(config.Config.of(made.to_dict()).rope, 64, 300)
    np.testing.assert_allclose(ours, torch.cat([cos[0, :, :32], sin[0, :, :32]], 1), atol=1e-4)


def test_sequences_end_where_generation_config_says(ks, tmp_path):
    reference = make(tmp_path, "llama")
    endless = greedy(reference, PROMPTS, 12)
    reference.generation_config.eos_token_id = [endless[0][0], endless[2][5]]
    reference.generation_config.save_pretrained(tmp_path)
    expected = greedy(reference, PROMPTS, 12)
    assert len(set(map(len, expected))) > 2
    model = load(tmp_path, ks)
    assert model.generate(PROMPTS, max_new_tokens=12) == expected
    assert model.generate(PROMPTS, max_new_tokens=12, eos_token_id=()) == endless


def test_a_state_dict_with_tied_embeddings(ks, tmp_path):
    reference = make(tmp_path, "tied, with biases")
    model = Decoder(reference.config.to_dict(), reference.state_dict(), client=ks, capacity=32)
    prompts = torch.tensor(PROMPTS[:1])
    assert model.generate(prompts, max_new_tokens=6) == greedy(reference, PROMPTS[:1], 6)


@pytest.fixture(scope="module")
def smol():
    try:
        return transformers.AutoTokenizer.from_pretrained(SMOL)
    except OSError as error:
        pytest.skip(f"needs {SMOL} from the Hugging Face hub: {error}")


def test_a_real_model(ks, smol):
    questions = ["What is the capital of France?", "Write one sentence about the sea, please."]
    prompts = [
        smol.apply_chat_template(
            [{"role": "user", "content": question}], add_generation_prompt=True, return_dict=False
        )
        for question in questions
    ]
    reference = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    expected = greedy(reference, prompts, 16)
    assert "Paris" in smol.decode(expected[0])
    with Decoder.from_pretrained(SMOL, client=ks, dtype="f32", batch=2, capacity=128) as model:
        assert model.generate(prompts, max_new_tokens=16) == expected


def test_the_example_answers_in_bf16(smol):
    assert "Paris" in python(PACKAGE / "examples/complete.py", "--tokens=10")
