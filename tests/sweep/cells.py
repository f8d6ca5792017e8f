"""Tries each feature on one tiny model, beside eager attention. A cell is right or refused: anything else raises."""

import contextlib
import functools
import warnings
from typing import NamedTuple
from unittest import mock

import torch
import transformers

import tiny
from models import CACHE

WIDTH = 12
NEW_TOKENS = 4
IDS = torch.randint(10, 40, (2, WIDTH), generator=torch.Generator().manual_seed(0))
MASKS = [torch.ones_like(IDS), (torch.arange(WIDTH) >= torch.tensor([[0], [5]])).long()]
GREEDY = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "eos_token_id": None, "use_cache": True}
GREEDY |= {"forced_eos_token_id": None, "return_dict_in_generate": True}

FEATURES = "register", "generate", "chunks", "drafts", "OffloadedCache", "CompressedCache", "TOVAPress"
RIGHT = "yes"


class Refused(NamedTuple):
    message: str


class Unbuildable(Exception):
    """transformers' own tiny model of this type cannot be built or run here."""


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=2e-3 * float(theirs.std()))


def outcome(check):
    try:
        return check() or RIGHT
    except NotImplementedError as error:
        raised_by = error.__traceback__
        while raised_by.tb_next:
            raised_by = raised_by.tb_next
        if "infer_ops" not in raised_by.tb_frame.f_globals["__name__"]:
            raise
        return Refused(str(error))


class Trial:
    def __init__(self, ops, name, kind):
        self.ops, self.name, self.kind = ops, name, kind
        self.extra = {}
        try:
            self.model = tiny.build(name, kind)
            self.states = self._reference_states()
            self.generates = kind in ("causal", "image-text", "encoder-decoder")
            self.expected = [self.generate(self.model, mask) for mask in MASKS] if self.generates else None
            if not all(states.isfinite().all() and states.std() > 0 for states in self.states):
                raise ValueError("its outputs are constant or not finite")
        except Exception as error:
            raise Unbuildable(f"{type(error).__name__}: {str(error).strip().splitlines()[0]}") from error

    def cells(self):
        return {feature: outcome(check) for feature, check in self.checks().items()}

    def checks(self):
        checks = {"register": self.register}
        if self.kind in ("causal", "image-text"):
            checks |= {
                "generate": self.plain,
                "chunks": self.chunks,
                "drafts": self.drafts,
                "OffloadedCache": lambda: self.cached(self.ops.hf.OffloadedCache),
                "CompressedCache": lambda: self.cached(functools.partial(self.ops.hf.CompressedCache, budget=64)),
                "TOVAPress": self.press,
            }
        return checks

    def _reference_states(self):
        try:
            return [self.forward(self.model, mask) for mask in MASKS]
        except (TypeError, ValueError):  # it does not run on text alone
            config = getattr(self.model.config, "vision_config", None) or getattr(self.model.config, "encoder", None)
            size = (config or self.model.config).image_size
            size = (size, size) if isinstance(size, int) else size
            self.extra = {"pixel_values": torch.randn(2, 3, *size, generator=torch.Generator().manual_seed(0))}
            return [self.forward(self.model, mask) for mask in MASKS]

    def forward(self, model, mask):
        """The outputs at the real tokens."""
        if self.kind == "image encoder":
            return model(**self.extra).logits
        if model.config.is_encoder_decoder:
            return model(input_ids=IDS, attention_mask=mask, decoder_input_ids=IDS[:, :7], **self.extra)[0]
        return model(input_ids=IDS, attention_mask=mask, **self.extra)[0][:, -WIDTH:][mask.bool()]

    def generate(self, model, mask, **options):
        options = GREEDY | {"output_logits": True} | self.extra | options
        return model.generate(input_ids=IDS, attention_mask=mask, **options)

    def assert_generates(self, model, make_options):
        for mask, expected in zip(MASKS, self.expected, strict=True):
            out = self.generate(model, mask, **make_options())
            if out.logits is not None:
                assert_close(torch.stack(out.logits), torch.stack(expected.logits))
            assert torch.equal(out.sequences, expected.sequences)

    @functools.cached_property
    def registered(self):
        return tiny.build(self.name, self.kind, self.ops.hf.register())

    def register(self):
        name = self.ops.hf.register()
        with mock.patch.dict(transformers.AttentionInterface._global_mapping) as functions:
            attend = functions[name] = mock.Mock(wraps=functions[name])
            for mask, expected in zip(MASKS, self.states, strict=True):
                assert_close(self.forward(self.registered, mask), expected)
        if self.generates:
            self.assert_generates(self.registered, dict)
        return None if attend.called else "unused"

    def ours(self, **options):
        """It is an error if the call is handed to transformers' loop, which would prove nothing."""
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "hf.generate runs transformers")
            try:
                self.assert_generates(self.model, lambda: {"custom_generate": self.ops.hf.generate} | options)
            except UserWarning:
                return "own loop"

    def plain(self):
        return self.ours(output_logits=False) or self.ours()

    def chunks(self):
        return self.ours(prefill_chunk_size=5)

    def drafts(self):
        return self.ours(output_logits=False, assistant_model=self.model, num_assistant_tokens=2)

    def cached(self, make):
        def in_loop(model, **options):
            self.assert_generates(model, lambda: {CACHE: make(model.config), **options})

        in_ours = outcome(lambda: in_loop(self.model, custom_generate=self.ops.hf.generate, prefill_chunk_size=5))
        in_theirs = outcome(lambda: in_loop(self.registered))
        if in_ours == in_theirs or (in_ours != RIGHT and in_theirs != RIGHT):
            return in_ours
        return "our loop" if in_ours == RIGHT else "their loop"

    def press(self):
        """Equal to hiding, from the new tokens, the half of the prompt that eager attention's last query weighs least."""
        press = self.ops.TOVAPress(0.5)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            with press(self.model):
                logits = torch.stack(self.generate(self.model, MASKS[0]).logits)
        if any("the press does nothing" in str(each.message) for each in caught):
            return "unused"
        with hiding_least_weighted_keys(self.model):
            assert_close(logits, torch.stack(self.generate(self.model, MASKS[0]).logits))
        assert not torch.equal(logits, torch.stack(self.expected[0].logits))

        def padded():
            with press(self.model):
                padded_logits = torch.stack(self.generate(self.model, MASKS[1]).logits)
            with hiding_least_weighted_keys(self.model, MASKS[1]):
                assert_close(padded_logits, torch.stack(self.generate(self.model, MASKS[1]).logits))

        return None if outcome(padded) == RIGHT else "unpadded"


@contextlib.contextmanager
def hiding_least_weighted_keys(model, real=MASKS[0]):
    look_up = transformers.AttentionInterface.get_interface
    sliding = transformers.DynamicCache(config=model.config).is_sliding
    biases = {}

    def attend(eager, module, query, key, value, attention_mask=None, **options):
        if query.shape[2] == 1 and module in biases:
            bias = torch.nn.functional.pad(biases[module], (0, key.shape[2] - WIDTH))[:, None, None]
            attention_mask = bias if attention_mask is None else attention_mask + bias
        out, weights = eager(module, query, key, value, attention_mask, **options)
        if query.shape[2] == WIDTH and not sliding[module.layer_idx] and module not in biases:
            scores = weights[:, :, -1, :WIDTH].mean(1).masked_fill(real == 0, -1)
            scores[:, -1] = 2
            ranks = scores.argsort(descending=True, stable=True).argsort()
            biases[module] = torch.where(ranks < real.sum(1, keepdim=True) // 2, 0.0, -1e30)
        return out, weights

    with mock.patch.object(
        transformers.AttentionInterface, "get_interface", lambda *given: functools.partial(attend, look_up(*given))
    ):
        yield
