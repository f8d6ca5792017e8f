"""`get_padding_offset`, `unpad` and `pad`."""

import importlib
import itertools

import pytest
import torch

from batches import ints


def real_tokens(lengths, width, side="right"):
    column = torch.arange(width, device=lengths.device)
    return (column if side == "right" else width - 1 - column) < lengths[:, None]


def listed(results):
    return [result.tolist() for result in results]


def test_the_two_running_sums_do_not_overlap(ops):
    *_, sums_q, sums_k = ops.get_padding_offset(torch.arange(4).view(2, 2), torch.tensor([1, 2]), 3)
    sums_q += 5
    assert sums_k.tolist() == [0, 1, 3]


def test_token_num_may_be_a_tensor(ops):
    lengths = torch.tensor([1, 2])
    assert ops.get_padding_offset(torch.arange(4).view(2, 2), lengths, lengths.sum())[0].tolist() == [0, 2, 3]


@pytest.mark.kernels_ci
def test_idle_rows_shift_nothing(ops, device):
    ids = torch.arange(-5, 11, device=device).view(4, 4)
    results = ops.get_padding_offset(ids, ints([[0], [3], [0], [2]], device), 5)
    assert listed(results) == [[-1, 0, 1, 7, 8], [0, 4, 5, 9], [1, 1, 1, 3, 3], [0, 0, 3, 3, 5], [0, 0, 3, 3, 5]]
    assert [result.dtype for result in results] == [torch.int64] + [torch.int32] * 4
    assert results[3].data_ptr() != results[4].data_ptr()


@pytest.mark.parametrize(
    "lengths, token_num, tokens, rows",
    [
        ([1, 2], 5, [10, 13, 14, 2, 2], [0, 1, 1, -1, -1]),
        ([2, 2], 3, [10, 11, 13], [0, 0, 1]),
        ([-4, 9], 4, [13, 14, 15, 2], [1, 1, 1, -1]),
        ([1, 2], 0, [], []),
    ],
)
def test_lengths_that_do_not_add_up_to_token_num(ops, device, lengths, token_num, tokens, rows):
    ids = torch.arange(10, 16, device=device).view(2, 3)
    packed, _, batch_ids, sums, _ = listed(ops.get_padding_offset(ids, ints(lengths, device), token_num))
    assert (packed, batch_ids) == (tokens, rows)
    assert sums == list(itertools.accumulate((min(max(n, 0), 3) for n in lengths), initial=0))


@pytest.mark.parametrize("batch, width", [(3, 2500), (40, 3), (0, 5), (4, 0)])
def test_many_blocks_and_batches_that_come_with_their_sums(ops, device, monkeypatch, batch, width):
    monkeypatch.setattr(importlib.import_module(f"{ops.__name__}._padding.launch"), "MAX_UNSUMMED_ROWS", 30)
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(2**40, (batch, width + 3), generator=generator).to(device)[:, 1:-2]
    lengths = torch.randint(width + 1, (batch,), generator=generator).to(device)
    real = real_tokens(lengths, width)
    packed, offsets, rows, sums, _ = ops.get_padding_offset(ids, lengths, int(lengths.sum()) + 1100)
    assert packed.tolist() == ids[real].tolist() + [2] * 1100
    assert rows.tolist() == real.nonzero()[:, 0].tolist() + [-1] * 1100
    assert sums.diff().tolist() == lengths.tolist() and sums[0] == 0
    assert offsets.tolist() == [int((~real[:row]).sum()) for row in range(batch)]


@pytest.mark.parametrize("layout", ["right", "left", "mask"])
@pytest.mark.parametrize(
    "trailing, dtype",
    [
        ((), torch.bool),
        ((3, 5), torch.bfloat16),
        ((2100,), torch.float64),
        ((16,), torch.float8_e4m3fn),
        ((0,), torch.int32),
    ],
    ids=str,
)
def test_pad_undoes_unpad(ops, device, layout, trailing, dtype):
    generator = torch.Generator().manual_seed(0)
    lengths = ints([3, 0, 5, 1], device)
    x = torch.randint(7, (5, 4, *trailing), generator=generator).to(device, dtype).transpose(0, 1)
    real = real_tokens(lengths, 5, layout)
    options = {"lengths": lengths, "padding_side": layout}
    if layout == "mask":
        real = real[:, [2, 0, 4, 1, 3]]
        options = {"mask": real.long()}
    result = ops.unpad(x, **options)
    assert torch.equal(result.tokens.double(), x.double()[real]) and result.tokens.dtype == dtype
    assert listed(result[1:]) == [[0, 3, 3, 8, 9], [0, 1, 2, 0, 1, 2, 3, 4, 0], [0] * 3 + [2] * 5 + [3], [2, -1, 7, 8]]
    padded = ops.pad(result.tokens, value=1, **options).double()
    assert padded.shape == x.shape and torch.equal(padded[real], x.double()[real]) and (padded[~real] == 1).all()


def test_a_tail_and_a_packed_batch_that_is_too_short(ops, device):
    x = torch.arange(1.0, 7.0, device=device).view(2, 3)
    lengths = ints([1, 2], device)
    long = ops.unpad(x, lengths, token_num=5)
    short = ops.unpad(x, lengths, token_num=2)
    assert listed(long) == [[1, 4, 5, 0, 0], [0, 1, 3], [0, 0, 1, 0, 0], [0, 1, 1, -1, -1], [0, 2]]
    assert short.tokens.tolist() == [1, 4] and short.last_indices.tolist() == [0, -1]
    assert ops.pad(long.tokens, lengths, value=-torch.inf).tolist() == [[1, -torch.inf], [4, 5]]
    assert ops.pad(long.tokens[:2], lengths, width=3, value=-1).tolist() == [[1, -1, -1], [4, -1, -1]]


def test_compiles_as_one_graph(ops, device):
    def run(ids, lengths):
        packed = ops.unpad(ids, mask=ids > 2, token_num=6)
        return *ops.get_padding_offset(ids, lengths, 7), *packed, ops.pad(packed.tokens, lengths, width=4, value=-1)

    arguments = torch.arange(8, device=device).view(2, 4), ints([1, 4], device)
    torch.compiler.reset()
    assert listed(torch.compile(run, fullgraph=True, backend="aot_eager")(*arguments)) == listed(run(*arguments))


@pytest.mark.gpu
@pytest.mark.parametrize("batch", [5, 1500, 70_000])
def test_one_graph_serves_all_lengths(ops, batch):
    ids = torch.randint(99, (batch, 7), device="cuda")
    lengths = torch.zeros(batch, dtype=torch.int32, device="cuda")
    ops.get_padding_offset(ids, lengths, ids.numel())
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        packed, _, rows, sums, _ = ops.get_padding_offset(ids, lengths, ids.numel())
    for _ in range(2):
        real = real_tokens(lengths.random_(8), 7)
        graph.replay()
        assert torch.equal(packed[: sums[-1]], ids[real]) and (rows[sums[-1] :] == -1).all()


@pytest.mark.gpu
def test_offsets_past_32_bits(ops):
    x = torch.zeros(3, 2**18, 4096, dtype=torch.int8, device="cuda")
    x[2, -1] = 7
    lengths = ints([2**18] * 3, "cuda")
    tokens = ops.unpad(x, lengths).tokens
    assert (tokens[-1] == 7).all() and torch.equal(ops.pad(tokens, lengths), x)


def test_debug_mode_names_bad_lengths(ops, monkeypatch):
    monkeypatch.setenv("INFER_OPS_DEBUG", "1")
    with pytest.raises(ValueError, match=r"seq_lens\[1\] must be between 0 and 3, got 4"):
        ops.get_padding_offset(torch.ones(2, 3).long(), ints([1, 4], "cpu"), 5)
    with pytest.raises(ValueError, match="4 real tokens, but the packed batch has room for 3"):
        ops.unpad(torch.ones(2, 3), ints([1, 3], "cpu"), token_num=3)


X = torch.ones(2, 3, dtype=torch.int64)
TWO = ints([1, 2], "cpu")


@pytest.mark.parametrize(
    "call, error, message",
    [
        (lambda ops: ops.get_padding_offset(X, TWO[:1], 3), ValueError, "seq_lens must have 2 entries"),
        (lambda ops: ops.get_padding_offset(X, TWO, TWO), TypeError, "token_num must be an integer"),
        (lambda ops: ops.get_padding_offset(X, TWO, -1), ValueError, "token_num must be at least 0"),
        (lambda ops: ops.unpad(X), ValueError, "lengths or mask, got neither"),
        (lambda ops: ops.unpad(X, mask=X.T), ValueError, r"mask must have shape \[2, 3\]"),
        (lambda ops: ops.unpad(X, TWO, padding_side="both"), ValueError, "padding_side must be"),
        (lambda ops: ops.unpad(X.to_sparse(), TWO), TypeError, "x must be a dense tensor"),
        (lambda ops: ops.pad(TWO, TWO, value=0.5), ValueError, "one that torch.int32 can hold, got 0.5"),
        (
            lambda ops: ops.unpad(X.float().requires_grad_(), TWO)[0].sum().backward(),
            NotImplementedError,
            "forward only",
        ),
    ],
)
def test_bad_arguments(ops, call, error, message):
    with pytest.raises(error, match=message):
        call(ops)
