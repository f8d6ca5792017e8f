"""Copies the contents of a paged store out of its pages, and back into those of another."""

import torch
from torch import Tensor

from ..._runtime import checks as check
from ..prefixes import NO_PAGE, Node
from .allocator import PageAllocator
from .memory import PageMemory


def export(pages: PageAllocator, most_bytes: int | None = None) -> dict[str, Tensor]:
    """The tree, with parents first, and each layer's tokens in that order, on the CPU.

    Past `most_bytes` of pages, the least recently used are left out.
    """
    nodes = _nodes_within(pages, most_bytes)
    if any(group.format.seals for group in pages.groups):  # the tokens of open pages are computed again
        nodes = [node for node in nodes if node.tokens == pages.page_size]
    numbers = {node: number for number, node in enumerate(nodes)}
    tensors = {
        "parents": _integers([numbers.get(node.parent, -1) for node in nodes]),  # type: ignore[arg-type]
        "lengths": _integers([node.tokens for node in nodes]),
        "keys": _integers([key for node in nodes for key in memoryview(node.keys).cast("q")]),
    }
    for number, group in _lasting_groups(pages):
        has_page = [node.pages[number] != NO_PAGE for node in nodes]
        rows = _rows(nodes, number, pages)
        for layer in group.tensors:
            tensors[f"{layer}.has_page"] = torch.tensor(has_page, dtype=torch.bool, device="cpu")
            for name, pool in _by_row(group, layer).items():
                tensors[name] = check.as_words(pool)[rows].view(pool.dtype).cpu()
    return tensors


def restore(pages: PageAllocator, tensors: dict[str, Tensor]) -> None:
    """Into an empty allocator."""
    root = pages.index.root
    nodes: list[Node] = []
    keys = tensors["keys"].split(tensors["lengths"].tolist())
    for parent_number, own_keys in zip(tensors["parents"].tolist(), keys, strict=True):
        parent = root if parent_number < 0 else nodes[parent_number]
        nodes.append(Node(own_keys.numpy().tobytes(), [NO_PAGE] * len(pages.groups), parent))

    for number, group in _lasting_groups(pages):
        has_page = tensors[f"{next(iter(group.tensors))}.has_page"].tolist()
        owners = [node for node, has in zip(nodes, has_page, strict=True) if has]
        for page, node in enumerate(owners):
            node.pages[number] = page
        group.resize(len(owners))
        rows = _rows(nodes, number, pages)
        for layer in group.tensors:
            for name, pool in _by_row(group, layer).items():
                check.as_words(pool)[rows] = check.as_words(tensors[name].to(pool))

    for node in nodes:
        assert node.parent is not None
        node.parent.children.insert(node.parent.place_of(node.keys), node)
    pages.recount()


def _nodes_within(pages: PageAllocator, most_bytes: int | None) -> list[Node]:
    nodes = list(pages.index.nodes())
    if most_bytes is None:
        return nodes
    kept: set[Node] = set()
    for number, pool in enumerate(pages.pools):
        for page in reversed(pool.cached):
            path = []
            node: Node | None = pages.index.owners[number][page]
            while node is not None and node.parent is not None and node not in kept:
                path.append(node)
                node = node.parent
            for node in reversed(path):
                most_bytes -= pages.bytes_of([int(own != NO_PAGE) for own in node.pages])
                if most_bytes < 0:
                    return [node for node in nodes if node in kept]
                kept.add(node)
    return [node for node in nodes if node in kept]


def _lasting_groups(pages: PageAllocator) -> list[tuple[int, PageMemory]]:
    return [(number, group) for number, group in enumerate(pages.groups) if not group.is_open]


def _by_row(group: PageMemory, layer: int) -> dict[str, Tensor]:
    """A layer's pools by their names in a file, with a row for each token, or for each sealed page."""
    if group.format.seals:
        return {f"{layer}.sealed": group.tensors[layer][0]}
    k, v = group.tensors[layer]
    return {f"{layer}.k": k.flatten(0, 1), f"{layer}.v": v.flatten(0, 1)}


def _rows(nodes: list[Node], group: int, pages: PageAllocator) -> Tensor:
    rows: list[int] = []
    for node in nodes:
        page = node.pages[group]
        if page == NO_PAGE:
            continue
        if pages.groups[group].format.seals:
            rows.append(page)
        else:
            rows += range(page * pages.page_size, page * pages.page_size + node.tokens)
    return _integers(rows).to(pages.device)


def _integers(values: list[int]) -> Tensor:
    return torch.tensor(values, dtype=torch.int64, device="cpu")
