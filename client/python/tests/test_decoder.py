"""What Decoder does besides equalling transformers, which test_torch_decoder.py checks."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from safetensors.numpy import save_file

import kernelserve
from kernelserve import InvalidArgument
from kernelserve.models import Decoder
from support import wait_until

CONFIG = {"model_type": "llama", "vocab_size": 50, "hidden_size": 32, "intermediate_size": 48}
CONFIG |= {"num_hidden_layers": 2, "num_attention_heads": 2}
PROMPTS = [[1, 5, 9, 4, 4, 30, 2], [7], [3, 8, 11, 49, 0, 6, 6, 21, 17, 2, 40]]


def random_state():
    layer = {f"self_attn.{name}_proj": (32, 32) for name in "qkvo"}
    layer |= {"mlp.gate_proj": (48, 32), "mlp.up_proj": (48, 32), "mlp.down_proj": (32, 48)}
    layer |= {"input_layernorm": (32,), "post_attention_layernorm": (32,)}
    shapes = {f"model.layers.{i}.{name}": shape for i in (0, 1) for name, shape in layer.items()}
    shapes |= {"model.embed_tokens": (50, 32), "model.norm": (32,), "lm_head": (50, 32)}
    random = np.random.default_rng(0)
    return {
        f"{name}.weight": random.normal(len(shape) == 1, 0.3, shape).astype(np.float32)
        for name, shape in shapes.items()
    }


@pytest.fixture
def model(ks):
    return Decoder(CONFIG, random_state(), client=ks, batch=3, capacity=2000, progress=False)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    save_file(random_state(), tmp_path / "model.safetensors")
    return tmp_path


@pytest.mark.parametrize("options", [{}, {"temperature": 1.5, "seed": 3}])
def test_chunks_of_a_prefill_change_nothing(model, monkeypatch, options):
    whole = model.generate(PROMPTS, max_new_tokens=6, **options)
    monkeypatch.setattr("kernelserve.models.decoder._CHUNK", 4)
    assert model.generate(PROMPTS, max_new_tokens=6, **options) == whole


def test_a_model_of_one_layer_decodes_as_it_prefills(ks):
    config = CONFIG | {"num_hidden_layers": 1}
    state = {name: value for name, value in random_state().items() if ".layers.1." not in name}
    model = Decoder(config, state, client=ks, batch=1, capacity=16, progress=False)
    [ids] = model.generate(PROMPTS[:1], max_new_tokens=4)
    assert model.generate([PROMPTS[0] + ids[:3]], max_new_tokens=1) == [ids[3:]]


def test_decoding_is_one_call_of_six_launches_a_layer(model, sent):
    model.generate(PROMPTS, max_new_tokens=20)
    assert len(sent["Run"]) == 1  # The prefill. The loop is a stream.
    steps = [step for step in model.profile(PROMPTS)["decode"].steps if step.op != "reshape"]
    layer = ["fused_linear", "rope", "attention", *["fused_linear"] * 3]
    expected = ["add", "embedding", *layer, *layer, "fused_linear", "argmax"]
    assert [step.kernel.partition(".")[0] for step in steps] == expected


def test_sampling(model):
    def sample(**options):
        return model.generate([[7]] * 3, max_new_tokens=16, **{"temperature": 3} | options)

    assert sample(seed=1) == sample(seed=1) != sample(seed=2)
    assert sample() != sample()
    assert len({tuple(ids) for ids in sample(seed=1)}) == 3
    assert sample(top_k=1) == sample(top_p=1e-6) == sample(temperature=0)


def test_a_stream_marks_ended_sequences(model):
    endless = model.generate(PROMPTS[:2], max_new_tokens=8)
    end = next(token for token in endless[0][1:-1] if token not in endless[1])
    rounds = list(model.stream(PROMPTS[:2], max_new_tokens=8, eos_token_id=end))
    kept = endless[0][: endless[0].index(end) + 1]
    assert [ids[0] for ids in rounds] == kept + [None] * (8 - len(kept))
    assert [ids[1] for ids in rounds] == endless[1]


def test_a_closed_stream_leaves_the_cache_to_the_next_call(model):
    long = [list(range(50)) * 4]
    expected = model.generate(long, max_new_tokens=8)
    for _ in range(10):
        stream = model.stream([[3]])
        for _ in range(3):
            next(stream)
        with pytest.raises(InvalidArgument, match="earlier stream"):
            model.generate(long)
        stream.close()
        assert model.generate(long, max_new_tokens=8) == expected


def test_a_loop_that_is_cut_off_cannot_reach_the_next_calls_cache(ks, model):
    expected = model.generate(PROMPTS, max_new_tokens=8)
    before, stream = {tensor.handle for tensor in ks.tensors()}, model.stream([[3]])
    for _ in range(3):
        next(stream)
    for connection in list(ks._balancer.home.endpoint.pool._busy):
        connection.cancel()
    with pytest.raises(kernelserve.Unavailable) as cut:
        list(stream)
    assert model.generate(PROMPTS, max_new_tokens=8) == expected
    after = {tensor.handle for tensor in ks.tensors()}
    assert len(after - before) == len(before - after) == 4  # Each layer's keys and values.
    assert cut.tb  # It still refers to the old program, as a notebook's last error would.


def test_threads_take_turns(model):
    def generate(prompt):
        return model.generate([prompt], max_new_tokens=20)

    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(generate, PROMPTS * 3)) == list(map(generate, PROMPTS)) * 3


def test_the_capacity_can_be_filled(ks):
    model = Decoder(CONFIG, random_state(), client=ks, dtype="bf16", capacity=256)
    assert [len(ids) for ids in model.generate(np.ones((2, 250), int))] == [6, 6]
    assert model.generate([[1]], max_new_tokens=0) == [[]]
    assert model.generate([]) == []
    assert model.generate(iter([[1]]), max_new_tokens=0) == [[]]


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ([[1], [2, 50]], {}, "prompt 1 has the id 50 at index 1; .* 0 to 49"),
        ([[-1]], {}, "has the id -1"),
        ([[2**32 + 1]], {}, "has the id 4294967297"),
        ([[1.5]], {}, "list of integers"),
        ([1, 2], {}, "prompt 0 must be a list"),
        (["Hello"], {}, "tokeniser"),
        ("Hello", {}, "list of prompts"),
        ([[1], []], {}, "prompt 1 is empty"),
        ([[1]] * 4, {}, "4 prompts, .* batch=3"),
        ([[1] * 2000], {}, "2000 tokens and 1 more .* capacity=2000"),
        ([[1] * 1990], {"max_new_tokens": 11}, "a capacity of 2001"),
        ([[1]], {"max_new_tokens": -1}, "max_new_tokens is -1"),
        ([[1]], {"temperature": float("nan")}, "temperature is nan"),
        ([[1]], {"top_p": 0}, "top_p is 0"),
        ([[1]], {"top_k": 1.5}, "top_k is 1.5"),
        ([[1]], {"eos_token_id": "</s>"}, "eos_token_id"),
    ],
)
def test_a_bad_call_is_refused_at_once(model, prompts, options, message):
    with pytest.raises(InvalidArgument, match=message):
        model.stream(prompts, **options)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"model_type": "gpt2"}, "'gpt2'; Decoder takes llama, mistral, qwen2, qwen3"),
        ({"quantization_config": {"bits": 4}}, "quantised"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope_type is 'dynamic'"),
        ({"rope_scaling": {"type": "llama3"}}, "original_max_position_embeddings is None"),
        ({"hidden_act": "relu"}, "hidden_act is 'relu'"),
        ({"hidden_size": "32"}, "hidden_size is '32'"),
        ({"tie_word_embeddings": "false"}, "tie_word_embeddings is 'false'; expected true or"),
        ({"num_hidden_layers": 3}, "no 'model.layers.2.input_layernorm.weight', nor 8 more"),
        ({"intermediate_size": 64}, r"gate_proj.weight' is \[48, 32\], .* \[64, 32\]"),
    ],
)
def test_a_model_that_does_not_fit_its_recipe(ks, fields, message):
    with pytest.raises(InvalidArgument, match=message) as held:
        Decoder(CONFIG | fields, random_state(), client=ks)
    assert ks.tensors() == [], held


@pytest.mark.parametrize("name", ["config.json", "generation_config.json", "model.safetensors"])
def test_a_damaged_file_is_named(ks, folder, name):
    (folder / "generation_config.json").write_text("{ }")
    (folder / name).write_bytes((folder / name).read_bytes()[:-2])
    with pytest.raises(InvalidArgument, match=f"cannot read .*{name}"):
        Decoder.from_pretrained(folder, client=ks)


def test_a_missing_file_is_named(ks, folder):
    (folder / "model.safetensors").rename(folder / "first.safetensors")
    with pytest.raises(InvalidArgument, match=r"has neither model\.safetensors nor"):
        Decoder.from_pretrained(folder, client=ks)
    shards = dict.fromkeys(random_state(), "first.safetensors") | {"lm_head.weight": "second"}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    with pytest.raises(InvalidArgument, match=r"cannot read 'lm_head.weight' from .*second"):
        Decoder.from_pretrained(folder, client=ks)
    with pytest.raises(InvalidArgument, match=r"absent/config\.json"):
        Decoder.from_pretrained(str(folder / "absent"), client=ks)
    with pytest.raises(InvalidArgument, match="is a file; give the folder"):
        Decoder.from_pretrained(folder / "first.safetensors", client=ks)


def test_loading_shows_progress_and_closing_frees_everything(own_server, folder, capsys):
    with kernelserve.connect(own_server.address) as ks:
        before = ks.info()["usage"]
        with Decoder.from_pretrained(folder, client=ks, capacity=64) as model:
            assert "100%" in capsys.readouterr().err
            model.generate(PROMPTS, max_new_tokens=4)
            assert ks.info()["usage"] != before
        assert ks.tensors() == []
        wait_until(lambda: ks.info()["usage"] == before)
        with pytest.raises(InvalidArgument, match="closed"):
            model.generate(PROMPTS)
