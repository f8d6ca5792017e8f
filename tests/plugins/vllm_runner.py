"""Holds tensors as vLLM's model runner does: one cache for all layers, and buffers that each step refills in place."""

import torch

HEADS = 8
KV_HEADS = 2
HEAD_DIM = 64
PAGE_SIZE = 16
LAYERS = 2
REQUESTS = 4
MAX_KEYS = 16384  # the model's limit, which sets the table's width

# vLLM's names for the orders in memory of layers, blocks, heads, the tokens of a block, and their content.
LAYOUTS = ("LBNHC", "LBHNC", "LHBNC", "BLNHC", "BLHNC", "BHLNC")


def empty_cache(layout, pages, content, dtype, fp8, device):
    """One layer's view, full of NaN."""
    sizes = {"L": LAYERS, "B": pages, "H": KV_HEADS, "N": PAGE_SIZE, "C": content}
    shape = [sizes[axis] for axis in layout]
    if fp8:
        memory = torch.full(shape, 0x7F, dtype=torch.uint8, device=device)
    else:
        memory = torch.full(shape, torch.nan, dtype=dtype, device=device)
    return memory.permute([layout.index(axis) for axis in "LBHNC"])[-1]


class Request:
    def __init__(self, length, width, pages):
        self.qkv = torch.randn(length, width)
        self.pages = pages
        self.computed = 0

    def share_prefix(self, other, pages):
        self.computed = pages * PAGE_SIZE
        self.qkv[: self.computed] = other.qkv[: self.computed]
        self.pages[:pages] = other.pages[:pages]


class Runner:
    def __init__(self, calls, layer, device, lengths, layout="LBNHC", v_dim=HEAD_DIM, scales=None):
        torch.manual_seed(0)
        self.calls = calls
        self.layer = layer
        self.device = device
        self.v_dim = v_dim
        self.scales = scales or calls.UNSCALED
        self.widths = [HEADS * HEAD_DIM, KV_HEADS * HEAD_DIM, KV_HEADS * v_dim]

        counts = [-(-length // PAGE_SIZE) for length in lengths]
        pages = (1 + torch.randperm(sum(counts))).split(counts)  # page 0 belongs to nobody
        self.requests = [Request(length, sum(self.widths), own) for length, own in zip(lengths, pages, strict=True)]
        self.cache = empty_cache(layout, 1 + sum(counts), HEAD_DIM + v_dim, torch.bfloat16, layer.fp8, device)

        most_tokens = sum(lengths)
        self.qkv = torch.zeros(most_tokens, sum(self.widths), dtype=torch.bfloat16, device=device)
        self.out = self.qkv.new_zeros(most_tokens, HEADS, v_dim)
        self.slots = torch.zeros(most_tokens, dtype=torch.int64, device=device)
        self.starts = torch.zeros(REQUESTS + 1, dtype=torch.int32, device=device)
        self.lengths = torch.zeros(REQUESTS, dtype=torch.int32, device=device)
        self.table = torch.zeros(REQUESTS, MAX_KEYS // PAGE_SIZE, dtype=torch.int32, device=device)

    def split(self, qkv):
        """Views, as of a fused projection's result."""
        q, k, v = qkv.split(self.widths, -1)
        return q.unflatten(1, (HEADS, -1)), k.unflatten(1, (KV_HEADS, -1)), v.unflatten(1, (KV_HEADS, -1))

    def forward(self, tokens, step):
        q, k, v = self.split(self.qkv[:tokens])
        self.layer.write(k, v, self.cache, self.slots[:tokens], self.scales)
        self.layer.attend(q, self.cache, step, self.out[:tokens], self.scales)

    def capture(self, tokens):
        """Returns what replays a step of up to `tokens`. Without a GPU, that makes the same calls again."""
        table = self.calls.used_columns(self.table, PAGE_SIZE, tokens, MAX_KEYS)
        step = self.calls.Step(self.starts, self.lengths, table)
        if self.device.type != "cuda":
            return lambda: self.forward(tokens, step)

        # vLLM's dummy batch shares the tokens out evenly, reads page 0 and writes nowhere.
        self.starts.copy_(torch.arange(REQUESTS + 1) * (tokens // REQUESTS))
        self.lengths.fill_(tokens // REQUESTS)
        self.table.zero_()
        self.slots.fill_(-1)
        self.forward(tokens, step)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            self.forward(tokens, step)
        return graph.replay

    def run_without_graph(self, batch):
        requests = len(batch)
        most_keys = max(request.computed for request, _ in batch)
        counts = [count for _, count in batch]
        table = self.calls.used_columns(self.table[:requests], PAGE_SIZE, max(counts), most_keys)
        self.forward(sum(counts), self.calls.Step(self.starts[: requests + 1], self.lengths[:requests], table))

    def run(self, batch, replay=None):
        """`batch` has pairs of a request and a count of new tokens. Returns each request's rows of the result."""
        self.qkv.fill_(torch.nan)
        self.out.fill_(torch.nan)
        self.slots.fill_(-1)
        self.lengths.zero_()
        self.table.zero_()
        start = 0
        for row, (request, count) in enumerate(batch):
            positions = request.computed + torch.arange(count)
            end = start + count
            self.qkv[start:end] = request.qkv[positions]
            self.slots[start:end] = request.pages[positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE
            self.starts[row + 1 :] = end
            self.table[row, : len(request.pages)] = request.pages
            if self.layer.window is not None:  # vLLM has taken back the pages that no query can see
                self.table[row, : max(request.computed - self.layer.window + 1, 0) // PAGE_SIZE] = 0
            request.computed += count
            self.lengths[row] = request.computed
            start = end
        if replay is None:
            self.run_without_graph(batch)
        else:
            replay()
        return self.out[:start].cpu().clone().split([count for _, count in batch])
