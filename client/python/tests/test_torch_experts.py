"""Mixtures of experts against transformers: greedy tokens, and a layer on expert servers."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import kernelserve
from kernelserve import InvalidArgument, _files
from kernelserve.models import Decoder, convert_experts
from support import PACKAGE, Server, needs, python, wait_until
from test_torch_decoder import PROMPTS, SIZES, YARN, greedy, load

torch = needs("torch")
transformers = needs("transformers")

# Block-scaled FP8 needs multiples of 128.
WIDE = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 64, "num_experts_per_tok": 2}
QWEN = {"num_experts": 4, "moe_intermediate_size": 128}
LATENT = {"kv_lora_rank": 128, "qk_nope_head_dim": 24, "qk_rope_head_dim": 8, "v_head_dim": 32}
DEEPSEEK = LATENT | {"num_key_value_heads": 4, "first_k_dense_replace": 1, "q_lora_rank": 128}
DEEPSEEK |= {"n_routed_experts": 6, "n_group": 3, "topk_group": 2, "moe_intermediate_size": 128}
MSCALE = YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}
MODELS = {
    "qwen3_moe": ("qwen3_moe", QWEN | {"norm_topk_prob": True, "attention_bias": True}),
    "a dense layer first": ("qwen3_moe", QWEN | {"mlp_only_layers": [0]}),
    "mixtral": ("mixtral", {"num_local_experts": 3, "sliding_window": 9}),
    "gpt_oss": ("gpt_oss", {"num_local_experts": 5, "sliding_window": 6, "swiglu_limit": 2.0}),
    "deepseek_v3": ("deepseek_v3", DEEPSEEK | {"rope_parameters": MSCALE}),
    "one query projection": (
        "deepseek_v3",
        DEEPSEEK | {"q_lora_rank": None, "rope_interleave": False, "n_shared_experts": 2},
    ),
}


def make(folder, name):
    family, fields = MODELS[name]
    fields = json.loads(json.dumps(SIZES | WIDE | fields))
    if family == "deepseek_v3":
        del fields["head_dim"]
    made = transformers.AutoConfig.for_model(family, **fields, eos_token_id=None)
    model = transformers.AutoModelForCausalLM.from_config(made).eval()
    generator = torch.Generator().manual_seed(0)
    for key, weight in model.state_dict().items():
        weight.normal_("norm" in key or "sinks" in key, 0.15, generator=generator)
    model.save_pretrained(folder)
    return model


def to_fp8(name, weight):
    """The tensors of a published checkpoint, and the values that they stand for."""
    rows, columns = weight.shape
    scales = np.random.default_rng(len(name)).uniform(
        0.002, 0.008, (-(-rows // 128), columns // 128)
    )
    scales = scales.astype(np.float32)
    each = np.kron(scales, np.ones((128, 128), np.float32))[:rows]
    elements = (weight / each).astype(ml_dtypes.float8_e4m3fn)
    return {name: elements, f"{name}_scale_inv": scales}, elements.astype(np.float32) * each


def to_mxfp4(name, weight):
    count, columns, rows = weight.shape
    random = np.random.default_rng(len(name))
    blocks = random.integers(256, size=(count, rows, columns // 32, 16), dtype=np.uint8)
    scales = random.integers(121, 124, blocks.shape[:-1], np.uint8)
    convert = pytest.importorskip("transformers.integrations.mxfp4").convert_moe_packed_tensors
    values = convert(torch.tensor(blocks), torch.tensor(scales), dtype=torch.float32).numpy()
    return {f"{name}_blocks": blocks, f"{name}_scales": scales}, values


def stored(folder):
    return {name: read() for name, read in _files.entries(folder)}


def rewrite(folder, state):
    (folder / "model.safetensors").unlink()  # A model may have it mapped.
    save_file(state, folder / "model.safetensors")


def quantize(folder):
    """Rewrites the checkpoint in its family's format, and gives the dequantised model."""
    fields = json.loads((folder / "config.json").read_text())
    is_fp4 = fields["model_type"] == "gpt_oss"
    plain, packed = load_file(folder / "model.safetensors"), {}
    for name, weight in plain.items():
        tensors = {name: weight}
        if is_fp4 and weight.ndim == 3:
            tensors, plain[name] = to_mxfp4(name, weight)
        elif not is_fp4 and weight.ndim == 2 and "layers" in name and ".gate." not in name:
            tensors, plain[name] = to_fp8(name, weight)
        packed |= tensors
    assert len(packed) > len(plain)
    save_file(plain, folder / "model.safetensors", {"format": "pt"})
    model = transformers.AutoModelForCausalLM.from_pretrained(folder).eval()
    rewrite(folder, packed)
    fp8 = {"quant_method": "fp8", "weight_block_size": [128, 128], "activation_scheme": "dynamic"}
    fields["quantization_config"] = {"quant_method": "mxfp4"} if is_fp4 else fp8
    (folder / "config.json").write_text(json.dumps(fields))
    return model


def assert_same_tokens(model, reference):
    expected = greedy(reference, PROMPTS[:3], 8)
    assert len({token for ids in expected for token in ids}) > 8
    assert model.generate(PROMPTS[:3], max_new_tokens=8) == expected


@pytest.mark.parametrize("name", MODELS)
def test_greedy_tokens_are_transformers(ks, tmp_path, name):
    reference = make(tmp_path, name)
    assert_same_tokens(load(tmp_path, ks), reference)


@pytest.mark.parametrize("name", ["qwen3_moe", "mixtral", "gpt_oss", "deepseek_v3"])
def test_a_quantised_checkpoint_gives_the_dequantised_models_tokens(ks, tmp_path, name):
    make(tmp_path, name)
    reference = quantize(tmp_path)
    model = load(tmp_path, ks)
    assert_same_tokens(model, reference)
    assert {tensor.dtype.itemsize for tensor in ks.tensors() if len(tensor.shape) > 2} == {1, 4}
    # As published, the other tensors are bf16, and so are some checkpoints' scales.
    narrow = {np.dtype(np.float32): ml_dtypes.bfloat16}
    state = {k: v.astype(narrow.get(v.dtype, v.dtype)) for k, v in stored(tmp_path).items()}
    rewrite(tmp_path, state)
    published = load(tmp_path, ks)
    assert published.dtype == ml_dtypes.bfloat16
    assert len(published.generate([[5, 6]], max_new_tokens=3)[0]) == 3


def test_a_state_dict_has_all_experts_in_one_tensor(ks, tmp_path):
    reference = make(tmp_path, "mixtral")
    model = Decoder(reference.config.to_dict(), reference.state_dict(), client=ks, capacity=300)
    assert_same_tokens(model, reference)


def test_a_latent_cache_is_stored_once(ks, tmp_path):
    make(tmp_path, "deepseek_v3")
    with load(tmp_path, ks):
        assert [t.shape for t in ks.tensors() if len(t.shape) == 4] == [(8, 1, 256, 136)] * 2


def test_a_damaged_checkpoint_is_refused_with_the_tensor_at_fault(ks, tmp_path):
    for name in ("mixtral", "gpt_oss"):
        make(tmp_path / name, name)
        quantize(tmp_path / name)
    fp8, fp4 = stored(tmp_path / "mixtral"), stored(tmp_path / "gpt_oss")
    out = "model.layers.1.self_attn.o_proj.weight"
    last = "model.layers.1.block_sparse_moe.experts.2.w3.weight_scale_inv"
    blocks = "model.layers.1.mlp.experts.down_proj_blocks"
    for name, state, message in [
        ("mixtral", fp8 | {f"{out}_scale_inv": None}, f"{out}' is float8_e4m3fn; expected f32"),
        ("mixtral", fp8 | {last: None}, f"has no '{last}'"),
        ("mixtral", fp8 | {last: np.ones((1, 1), np.float32)}, rf"{last}' is \[1, 1\]"),
        ("mixtral", fp8 | {out: fp8[out].view(ml_dtypes.float8_e5m2)}, f"{out}' from .*F8_E5M2"),
        ("gpt_oss", fp4 | {blocks: None}, f"has no '{blocks}'"),
    ]:
        rewrite(tmp_path / name, {key: each for key, each in state.items() if each is not None})
        with pytest.raises(InvalidArgument, match=message):
            load(tmp_path / name, ks)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"num_experts_per_tok": 7}, "num_experts_per_tok is 7; expected at most 6"),
        ({"num_experts_per_tok": 5}, "num_experts_per_tok is 5; expected at most 4"),
        ({"n_routed_experts": 7}, "n_group is 3, which does not divide its 7"),
        ({"topk_group": 4}, "topk_group is 4; expected at most 3"),
        ({"scoring_func": "softmax"}, "scoring_func is 'softmax'"),
    ],
)
def test_a_bad_router_is_refused_before_any_weight_is_read(ks, fields, message):
    with pytest.raises(InvalidArgument, match=message):
        Decoder(SIZES | WIDE | DEEPSEEK | {"model_type": "deepseek_v3"} | fields, {}, client=ks)


def assert_callers_merge(address, layer):
    """Four clients call each of a shard's models at once, and the first sends NaN."""
    random = np.random.default_rng(layer)
    tokens = [random.standard_normal((count, 128), np.float32) for count in (300, 1, 200, 3)]
    tokens[0][::2] = np.nan
    with ExitStack() as stack, ThreadPoolExecutor(len(tokens)) as threads:
        clients = [stack.enter_context(kernelserve.connect(address)) for _ in tokens]

        def merged(name, calls):
            models = [client.model(f"{name}-{layer}") for client in clients]
            alone = [model(call) for model, call in zip(models, calls, strict=True)]

            def the_first_has_company():
                results = list(threads.map(lambda model, call: model(call), models, calls))
                for result, expected in zip(results, alone, strict=True):
                    for output, values in expected.items():
                        np.testing.assert_allclose(result[output], values, atol=1e-4)
                return results[0].timing.batch_calls > 1

            wait_until(the_first_has_company)
            return alone

        routes = merged("router", [{"x": x} for x in tokens])
        calls = [
            {
                "x": x,
                "ids": np.where(route["ids"] < 2, route["ids"], -1),
                "weights": route["weights"],
            }
            for x, route in zip(tokens, routes, strict=True)
        ]
        assert all(np.isfinite(each["out"]).all() for each in merged("experts", calls)[1:])


def test_two_servers_share_a_layer(tmp_path):
    """One pair of servers holds a layer of each format: gpt-oss's 0, and DeepSeek's 1."""
    references = []
    for layer, name in enumerate(["gpt_oss", "deepseek_v3"]):
        make(tmp_path / name, name)
        references.append(quantize(tmp_path / name).model.layers[layer].mlp)
        for shard in "01":
            flags = [f"--shard={shard}/2", f"--layers={layer}", "--dtype=f32"]
            convert_experts.main([str(tmp_path / name), str(tmp_path / shard), *flags])
    x, out = tmp_path / "x.npy", tmp_path / "out.npy"
    np.save(x, tokens := np.random.default_rng(0).standard_normal((9, 128), np.float32))
    with (
        Server(tmp_path, "--models", tmp_path / "0") as first,
        Server(tmp_path, "--models", tmp_path / "1") as second,
    ):
        for layer, (block, count) in enumerate(zip(references, [5, 6], strict=True)):
            flags = [f"--layer={layer}", f"--experts={count}", "--dtype=float32", f"--out={out}"]
            python(PACKAGE / "examples/expert_shards.py", x, first.address, second.address, *flags)
            with torch.no_grad():
                expected = block(torch.tensor(tokens)[None])[0].reshape(9, 128)
            np.testing.assert_allclose(np.load(out), expected, atol=1e-4)
            assert_callers_merge(first.address, layer)
        assert first.metrics()["batch_failures_total"] == 0


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--shard=2/2", "--shard is '2/2'"),
        ("--shard=0/5", "N at most 4"),
        ("--layers=0", r"layer 0 has no experts; those that do are \[1\]"),
    ],
)
def test_a_bad_conversion_writes_nothing(tmp_path, flag, message):
    make(tmp_path, "a dense layer first")
    with pytest.raises(SystemExit, match=message):
        convert_experts.main([str(tmp_path), str(tmp_path / "models"), flag])
    assert not (tmp_path / "models").exists()
