"""transformers models give eager attention's logits, through `hf.register()` and through the repo's name."""

import importlib
import subprocess
import sys

import kernels
import pytest
import torch

import models
from batches import filled, running_sum
from models import transformers

BEST = "cuda" if torch.cuda.is_available() else "cpu"  # for tests that the interpreter would only slow down
TOKENS = 9
IDS = torch.randint(1, models.VOCABULARY, (3, TOKENS), generator=torch.Generator().manual_seed(0))
PADDING = {
    "none": ["111111111"] * 3,
    "left": ["111111111", "000111111", "000000001"],
    "right": ["111111111", "111110000", "001111100"],
    "gaps": ["111111111", "110011011", "010111111"],
}
PACKED = torch.tensor([[0, 1, 2, 3, 4, 5, 0, 1, 2], [5, 6, 7, 0, 0, 1, 2, 3, 4], [3, 4, 5, 6, 7, 8, 9, 10, 11]])


def padding(kind, device="cpu"):
    return torch.tensor([[int(digit) for digit in row] for row in PADDING[kind]], device=device)


@pytest.fixture
def registered(ops):
    return ops.hf.register()


@pytest.fixture
def by_repo(repo_id, monkeypatch):
    hub_kernels = importlib.import_module("transformers.integrations.hub_kernels")
    if not hub_kernels.is_kernels_available():  # each transformers release accepts one `kernels` release
        monkeypatch.setattr(hub_kernels, "is_kernels_available", lambda: True)
        monkeypatch.setattr(
            hub_kernels, "get_kernel", lambda repo, **_: kernels.get_kernel(repo, version=1, trust_remote_code=True)
        )
    return repo_id


@pytest.fixture(params=["registered", "by_repo"])
def route(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def problems(ops, monkeypatch):
    """Every call that reaches the attention core."""
    core, seen = importlib.import_module(f"{ops.__name__}._attention"), []
    attend = core.attend
    monkeypatch.setattr(core, "attend", lambda problem, *rest: (seen.append(problem), attend(problem, *rest)))
    return seen


def compare(model, name, run, tolerance=2e-4):
    expected = run(model)
    model.set_attn_implementation(name, allow_all_kernels=True)
    assert model.config._attn_implementation == name
    torch.testing.assert_close(run(model), expected, rtol=tolerance, atol=tolerance)


def real_logits(mask):
    return lambda model: model(IDS.to(mask.device), attention_mask=mask).logits[mask.bool()]


def generation(mask, **options):
    options = {"max_new_tokens": 3, "do_sample": False, "disable_compile": True, **options}
    options |= {"attention_mask": mask, "output_logits": True, "return_dict_in_generate": True}
    return lambda model: model.generate(IDS[:, : mask.shape[1]].to(mask.device), **options).logits


@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma2", "gpt_oss"])
def test_generation_from_a_padded_batch(route, device, family, problems):
    compare(models.tiny(family, device), route, generation(padding("left", device), max_new_tokens=2))
    # On a GPU, a layer that is like the one before repeats its launches and never reaches the core.
    assert len(problems) in (2, 4) and all(problem.visibility.mask is None for problem in problems)


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt_oss"])
@pytest.mark.parametrize("kind", ["none", "left", "right"])
def test_plain_padding_needs_no_mask(route, family, kind, problems):
    compare(models.tiny(family, "cpu"), route, real_logits(padding(kind)))
    assert [problem.visibility.mask for problem in problems] == [None, None]


def test_gaps_need_one_row_of_a_mask(registered, problems):
    compare(models.tiny("gpt_oss", "cpu"), registered, real_logits(padding("gaps")))
    assert [problem.visibility.mask.shape for problem in problems] == [(3, 1, 1, TOKENS)] * 2


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma2"])
@pytest.mark.parametrize("kind", ["none", "left", "gaps"])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_caches(registered, family, kind, cache, problems):
    compare(models.tiny(family, "cpu"), registered, generation(padding(kind), cache_implementation=cache))
    assert all(problem.visibility.mask is None or problem.visibility.mask.shape[2] == 1 for problem in problems)


@pytest.mark.parametrize("kind", ["none", "left"])
@pytest.mark.filterwarnings("ignore:.*static cache")
def test_a_static_cache_by_repo_name(by_repo, kind):
    """Without padding, transformers tells a kernel how full the cache is only if its name has "flash" in it.

    5.18 to 5.20 do not tell it even then, so all that we can do is to warn.
    """
    model, name = models.tiny("gemma2", "cpu"), f"{by_repo}:flash2"
    run = generation(padding(kind), cache_implementation="static")
    if kind == "none" and transformers.__version__.startswith(("5.18.", "5.19.", "5.20.")):
        model.set_attn_implementation(name, allow_all_kernels=True)
        with pytest.warns(UserWarning, match="static cache"):
            run(model)
    else:
        compare(model, name, run)


def test_a_static_cache_of_unknown_length_warns(by_repo):
    model = models.tiny("llama", "cpu")
    model.set_attn_implementation(by_repo, allow_all_kernels=True)
    with pytest.warns(UserWarning, match="static cache"):
        model(IDS, None, None, transformers.StaticCache(config=model.config, max_cache_len=16))


def test_a_model_with_its_own_attention_is_refused(registered):
    config = transformers.BloomConfig(vocab_size=models.VOCABULARY, hidden_size=16, n_layer=1, n_head=2)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=registered)
    with pytest.raises(NotImplementedError, match="bloom models compute attention themselves"):
        model(IDS)


@pytest.mark.parametrize("masked", [False, True])
def test_prefill_in_chunks_into_a_static_cache(registered, masked):
    ids, mask = IDS.to(BEST), padding("left" if masked else "none", BEST)

    def run(model):
        cache = transformers.StaticCache(config=model.config, max_cache_len=16)
        chunks = [
            model(ids[:, start:end], mask[:, :end] if masked else None, None, cache).logits
            for start, end in [(0, 2), (2, 3), (3, 9)]
        ]
        return torch.cat(chunks, 1)[mask.bool()]

    compare(models.tiny("gemma2", BEST), registered, run)


def test_packed_position_ids(registered, problems):
    inputs = {"input_ids": IDS.to(BEST), "position_ids": PACKED.to(BEST), "use_cache": False}
    compare(models.tiny("gemma2", BEST), registered, lambda model: model(**inputs).logits)
    assert [(x.visibility.mask, x.queries.cu_seqlens.tolist()) for x in problems] == [
        (None, [0, 6, 9, 12, 13, 18, 27])
    ] * 2


@pytest.mark.parametrize("row", [0, 2], ids=["packed", "not from 0"])
def test_one_row_of_positions(route, row):
    inputs = {"input_ids": IDS[:1], "position_ids": PACKED[row][None], "use_cache": False}
    compare(models.tiny("llama", "cpu"), route, lambda model: model(**inputs).logits)


def test_explicit_sequence_lengths(registered):
    model, sums = models.tiny("gemma2", "cpu"), running_sum([6, 3], "cpu")
    expected = torch.cat([model(part).logits for part in IDS[:1].split([6, 3], 1)], 1)
    model.set_attn_implementation(registered)
    logits = model(IDS[:1], position_ids=PACKED[:1], cu_seq_lens_q=sums, cu_seq_lens_k=sums).logits
    torch.testing.assert_close(logits, expected, rtol=2e-4, atol=2e-4)


def test_a_four_dimensional_mask_alone_decides(registered):
    generator = torch.Generator().manual_seed(0)
    visible = (torch.rand(3, 1, TOKENS, TOKENS, generator=generator) < 0.5) | torch.eye(TOKENS, dtype=torch.bool)
    additive = torch.where(visible, 0.0, torch.finfo(torch.float32).min).to(BEST)
    model, ids = models.tiny("gemma2", BEST), IDS.to(BEST)
    compare(model, registered, lambda model: model(ids, additive).logits)
    torch.testing.assert_close(model(ids, visible.to(BEST)).logits, model(ids, additive).logits, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("kind", PADDING)
@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_bidirectional_models(registered, family, kind):
    compare(models.tiny(family, "cpu", is_causal=False), registered, real_logits(padding(kind)))


def test_other_patterns_are_evaluated(registered):
    masking = importlib.import_module("transformers.masking_utils")

    def run(model):
        arguments = model.config, torch.empty(3, TOKENS, 0), padding("left"), None
        masks = (
            masking.create_causal_mask(*arguments, or_mask_function=lambda batch, head, query, key: key < 5),
            masking.create_chunked_causal_mask(*arguments),
        )
        return [model(IDS, mask).logits[padding("left").bool()] for mask in masks]

    compare(models.tiny("llama", "cpu", attention_chunk_size=4), registered, run)


def test_a_window_counts_the_query_itself(registered, device):
    attend, values = transformers.AttentionInterface()[registered], filled(range(10), device)[None].transpose(1, 2)
    for queries in 10, 1:
        out, _ = attend(torch.nn.Module(), values[:, :, :queries] * 0, values, values, None, sliding_window=4)
        assert (out[0, -1] == 7.5).all()


def test_autocast(registered, problems):
    with torch.autocast("cpu", torch.bfloat16):
        compare(models.tiny("llama", "cpu"), registered, real_logits(padding("left")), tolerance=0.2)
    assert {problem.queries.q.dtype for problem in problems} == {torch.bfloat16}


def test_a_padded_prefill_compiles_as_one_graph(registered):
    model, run = models.tiny("gemma2", "cpu"), real_logits(padding("left"))
    expected = run(model)
    model.set_attn_implementation(registered)
    shapes = []

    def record_shapes(graph, _):
        shapes.extend(getattr(node.meta.get("example_value"), "shape", ())[-2:] for node in graph.graph.nodes)
        return graph

    compiled = torch.compile(model, fullgraph=True, backend=record_shapes)
    torch.testing.assert_close(run(compiled), expected, rtol=2e-4, atol=2e-4)
    assert (1, TOKENS) in shapes and (TOKENS, TOKENS) not in shapes


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_decoding_compiles_once(registered, where):
    """On a GPU this is `generate`'s default for a static cache: Inductor with CUDA graphs."""
    model, mask = models.tiny("llama", where, num_hidden_layers=1), padding("left", where)
    expected = generation(mask, max_new_tokens=5)(model)
    config = transformers.CompileConfig(
        fullgraph=True, **({"backend": "eager", "mode": None} if where == "cpu" else {})
    )
    config._compile_all_devices = True
    model.set_attn_implementation(registered)
    run = generation(
        mask, max_new_tokens=5, cache_implementation="static", disable_compile=False, compile_config=config
    )
    torch.compiler.reset()
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    torch.testing.assert_close(run(model), expected, rtol=2e-4, atol=2e-4)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == graphs + 1


@pytest.mark.parametrize(("name", "value"), [("dropout", 0.1), ("output_attentions", True), ("position_bias", IDS)])
def test_what_is_lacking_raises(registered, name, value):
    x = torch.zeros(1, 2, 3, 16)
    with pytest.raises(NotImplementedError, match=name):
        transformers.AttentionInterface()[registered](torch.nn.Module(), x, x, x, None, **{name: value})


def test_loading_the_package_imports_no_transformers(repo_id):
    script = f"import kernels, sys; kernels.get_kernel({repo_id!r}, version=1).hf.register; print(sorted(sys.modules))"
    loaded = subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True).stdout
    assert "'torch'" in loaded and "'transformers'" not in loaded


def test_continuous_batching_by_repo_name(by_repo):
    model = models.tiny("llama", BEST)
    prompts = [IDS[row, : TOKENS - 3 * row].tolist() for row in range(3)]
    expected = [
        model.generate(IDS.new_tensor([ids]).to(BEST), max_new_tokens=5)[0, len(ids) :].tolist() for ids in prompts
    ]
    model.set_attn_implementation(f"{by_repo}:flash2", allow_all_kernels=True)
    config = transformers.GenerationConfig(max_new_tokens=5, do_sample=False, eos_token_id=-1)
    batching = transformers.ContinuousBatchingConfig(num_blocks=16, max_batch_tokens=16)
    results = model.generate_batch(prompts, config, batching, progress_bar=False)
    assert [results[f"req_{row}"].generated_tokens for row in range(3)] == expected
    assert by_repo in model.config._attn_implementation


@pytest.mark.model
def test_a_real_model(route):
    name = models.real_model()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    texts = ["The capital of France is", "Water boils at a temperature that depends on the pressure of the"]
    inputs = tokenizer(texts, padding=True, return_tensors="pt").to(BEST)
    logits = []
    for attention in "eager", route:
        options = {"dtype": torch.float32, "attn_implementation": attention, "allow_all_kernels": True}
        with torch.no_grad():
            model = transformers.AutoModelForCausalLM.from_pretrained(name, **options).to(BEST)
            logits.append(model(**inputs).logits[inputs.attention_mask.bool()])
    torch.testing.assert_close(logits[1], logits[0], rtol=1e-3, atol=1e-3)
