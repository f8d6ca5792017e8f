"""Tries each feature on one tiny model, beside eager attention. A cell is right or refused: anything else raises."""

import contextlib
import functools
import importlib
import inspect
import warnings
from typing import NamedTuple
from unittest import mock

import pictures
import tiny
import torch

from models import CACHE, transformers

WIDTH = 12
NEW_TOKENS = 4
IDS = torch.randint(10, 40, (2, WIDTH), generator=torch.Generator().manual_seed(0))
UNPADDED = torch.ones_like(IDS)
PADDED = (torch.arange(WIDTH) >= torch.tensor([[0], [5]])).long()
MASKS = UNPADDED, PADDED
GREEDY = {
    "max_new_tokens": NEW_TOKENS,
    "do_sample": False,
    "eos_token_id": None,
    "forced_eos_token_id": None,
    "use_cache": True,
    "output_logits": True,
    "return_dict_in_generate": True,
}

# The ways in which a cell can be right. `page.py` explains each.
RIGHT = "yes"
NO_EFFECT = "no effect"
HANDED_OVER = "handed over"
OUR_LOOP = "with generate"
THEIR_LOOP = "with register"
UNPADDED_ONLY = "unpadded"
NOT_TRIED = ""


class Refused(NamedTuple):
    message: str


class Unbuildable(Exception):
    """transformers' own tiny model of this type cannot be built or run here."""


def text_inputs(mask):
    """Copies, since some models change their inputs in place."""
    return {"input_ids": IDS.clone(), "attention_mask": mask.clone()}


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=2e-3 * float(theirs.std()))


def assert_same_text(ours, theirs, with_logits=True):
    if with_logits:
        assert_close(torch.stack(ours.logits), torch.stack(theirs.logits))
    assert torch.equal(ours.sequences, theirs.sequences)


def outcome(check):
    """Only a `NotImplementedError` that the package itself raises is a refusal."""
    try:
        return check()
    except NotImplementedError as error:
        raised_by = error.__traceback__
        while raised_by.tb_next:
            raised_by = raised_by.tb_next
        if "infer_ops" not in raised_by.tb_frame.f_globals["__name__"]:
            raise
        return Refused(str(error))


@contextlib.contextmanager
def warnings_with(words):
    """Yields a list, which holds the warnings with these words once the block has ended."""
    found = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield found
    found.extend(each for each in caught if words in str(each.message))


@contextlib.contextmanager
def watching_attention(name):
    """Yields a mock that records the calls of this attention function."""
    functions = transformers.AttentionInterface._global_mapping
    with mock.patch.dict(functions, {name: mock.Mock(wraps=functions[name])}):
        yield functions[name]


class Trial:
    def __init__(self, ops, name, kind, variant=None):
        self.ops = ops
        self.build = functools.partial(tiny.build, name, kind, variant)
        self.kind = kind
        self.generates = kind in ("causal", "image-text", "encoder-decoder")
        self.images = {}
        try:
            self.model = self.build()
            self.states = self._reference_states()
            if not all(states.isfinite().all() and states.std() > 0 for states in self.states):
                raise ValueError("its outputs are constant or not finite")
            if self.generates:
                self.expected = [self.generate(self.model, mask) for mask in MASKS]
        except Exception as error:
            raise Unbuildable(f"{type(error).__name__}: {str(error).strip()[:200]}") from error

    def cells(self):
        return {feature: outcome(check) for feature, check in self.checks().items()}

    def checks(self):
        if not self.generates:
            return {"register": self.register}
        return {
            "register": self.register,
            "generate": self.plain,
            "chunks": self.chunks,
            "drafts": self.drafts,
            "paged": self.paged,
            "images": self.with_images,
            "offloaded": lambda: self.cached(self.ops.hf.OffloadedCache),
            "compressed": lambda: self.cached(functools.partial(self.ops.hf.CompressedCache, budget=64)),
            "press": self.press,
        }

    def _reference_states(self):
        """On text alone, unless the model needs an image."""
        with contextlib.suppress(AttributeError, TypeError, ValueError):
            return [self.forward(self.model, mask) for mask in MASKS]
        config = getattr(self.model.config, "vision_config", self.model.config)
        size = getattr(config, "image_size", 64)
        if isinstance(size, int):
            size = size, size
        self.images = {"pixel_values": torch.randn(2, 3, *size, generator=torch.Generator().manual_seed(0))}
        return [self.forward(self.model, mask) for mask in MASKS]

    def forward(self, model, mask):
        """The outputs at the real tokens."""
        if self.kind == "image encoder":
            return model(**self.images).logits
        if model.config.is_encoder_decoder:
            return model(**text_inputs(mask), decoder_input_ids=IDS[:, :7].clone(), **self.images)[0]
        states = model(**text_inputs(mask), **self.images)[0]
        return states[:, -WIDTH:][mask.bool()]

    def generate(self, model, mask, **options):
        return model.generate(**text_inputs(mask) | GREEDY | self.images | options)

    def logits(self, mask):
        return torch.stack(self.generate(self.model, mask).logits)

    def assert_generates(self, model, make_cache=None, **options):
        """Returns whether `hf.generate` handed a call over."""
        is_handed_over = False
        for mask, expected in zip(MASKS, self.expected, strict=True):
            if make_cache is not None:
                options[CACHE] = make_cache(model.config)
            with warnings_with("hf.generate runs transformers") as handovers:
                out = self.generate(model, mask, **options)
            if handovers:  # on some models, transformers' own result depends on the chunks
                is_handed_over = True
                expected = self.generate(model, mask, prefill_chunk_size=options.get("prefill_chunk_size"))
            assert_same_text(out, expected, options.get("output_logits", True))
            if make_cache is not None:
                assert options[CACHE].get_seq_length() >= WIDTH, "the model ignored the cache"
        return is_handed_over

    @functools.cached_property
    def registered(self):
        return self.build(attention=self.ops.hf.register())

    def register(self):
        model = self.registered
        with watching_attention(self.ops.hf.register()) as attend:
            for mask, expected in zip(MASKS, self.states, strict=True):
                assert_close(self.forward(model, mask), expected)
        if self.generates:
            self.assert_generates(model)
        return RIGHT if attend.called else NO_EFFECT

    def in_our_loop(self, **options):
        is_handed_over = self.assert_generates(self.model, custom_generate=self.ops.hf.generate, **options)
        return HANDED_OVER if is_handed_over else RIGHT

    def plain(self):
        """Asking for logits changes how the loop samples, so both ways are tried."""
        self.in_our_loop(output_logits=False)
        outcome(self._with_type_ids)
        return self.in_our_loop()

    def _with_type_ids(self):
        """Processors and tokenizers add them, as zeros for text. Some models ignore those, and some do not."""
        accepted = inspect.signature(self.model.forward).parameters
        types = {name: torch.zeros_like(IDS) for name in ("token_type_ids", "mm_token_type_ids") if name in accepted}
        if types:
            ours = self.generate(self.model, PADDED, custom_generate=self.ops.hf.generate, **types)
            assert_same_text(ours, self.generate(self.model, PADDED, **types))

    def chunks(self):
        return self.in_our_loop(prefill_chunk_size=5)

    def drafts(self):
        return self.in_our_loop(output_logits=False, assistant_model=self.model, num_assistant_tokens=2)

    def paged(self):
        """An earlier call has left all but the last three tokens of each prompt in the cache."""
        options = {"custom_generate": self.ops.hf.generate, CACHE: self.ops.hf.PagedCache(self.model.config)}
        self.generate(self.model, PADDED[:, :-3], input_ids=IDS[:, :-3].clone(), max_new_tokens=1, **options)
        runner = importlib.import_module(f"{self.ops.__name__}._engine.runner").Runner
        with mock.patch.object(runner, "run", autospec=True, side_effect=runner.run) as run:
            out = self.generate(self.model, PADDED, **options)
        assert_same_text(out, self.expected[1])
        first_plan = run.call_args_list[0].args[1]
        assert first_plan.arrays["tokens"].size < WIDTH, "the prompts were read again"
        return RIGHT

    def with_images(self):
        """Under `hf.register()`, and in our loop: whole, in chunks, and over a cache that has seen other images."""
        inputs = pictures.readable_prompt(self.model, IDS, PADDED) if self.kind == "image-text" else None
        if inputs is None:
            return NOT_TRIED
        expected = self.generate(self.model, PADDED, **inputs)
        if outcome(self.register) == RIGHT:
            assert_same_text(self.generate(self.registered, PADDED, **inputs), expected)
        ours = {"custom_generate": self.ops.hf.generate}
        with warnings_with("hf.generate runs transformers") as handovers:
            assert_same_text(self.generate(self.model, PADDED, **inputs, **ours), expected)
        if handovers:
            return HANDED_OVER
        ours |= {CACHE: self.ops.hf.PagedCache(self.model.config), "prefill_chunk_size": 3}
        self.generate(self.model, PADDED, **pictures.with_other_images(inputs), **ours)
        assert_same_text(self.generate(self.model, PADDED, **inputs, **ours), expected)
        return RIGHT

    def cached(self, make_cache):
        def in_their_loop():
            try:
                self.assert_generates(self.registered, make_cache)
            except ValueError as error:
                if "uses cache of its own" not in str(error):  # MiniMax's own refusal
                    raise
                return None
            return RIGHT

        ours = outcome(lambda: self.in_our_loop(make_cache=make_cache, prefill_chunk_size=5))
        theirs = outcome(in_their_loop)
        if ours == RIGHT:
            return RIGHT if theirs == RIGHT else OUR_LOOP
        return THEIR_LOOP if theirs == RIGHT else ours

    def press(self):
        unpadded = self._press_on(UNPADDED)
        if unpadded == RIGHT and outcome(lambda: self._press_on(PADDED)) != RIGHT:
            return UNPADDED_ONLY
        return unpadded

    def _press_on(self, mask):
        """TOVA is equal to hiding the half of the prompt that eager attention's last query weighs least."""
        with warnings_with("the press does nothing") as notices, self.ops.TOVAPress(0.5)(self.model):
            logits = self.logits(mask)
        if notices:
            assert_close(logits, self.logits(mask))
            return NO_EFFECT
        with hiding_least_weighted_keys(self.model, mask):
            assert_close(logits, self.logits(mask))
        if mask is UNPADDED:
            assert not torch.equal(logits, torch.stack(self.expected[0].logits))
        return RIGHT


@contextlib.contextmanager
def hiding_least_weighted_keys(model, real):
    """They are hidden from the new tokens, in each layer that has full attention."""
    look_up = transformers.AttentionInterface.get_interface
    is_sliding = transformers.DynamicCache(config=model.config).is_sliding
    biases = {}

    def attend(eager, module, query, key, value, attention_mask=None, **options):
        if query.shape[2] == 1 and module in biases:
            bias = torch.nn.functional.pad(biases[module], (0, key.shape[2] - WIDTH))[:, None, None]
            attention_mask = bias if attention_mask is None else attention_mask + bias
        out, weights = eager(module, query, key, value, attention_mask, **options)
        if query.shape[2] == WIDTH and not is_sliding[module.layer_idx] and module not in biases:
            scores = weights[:, :, -1, :WIDTH].mean(1).masked_fill(real == 0, -1)
            scores[:, -1] = 2  # above any weight
            ranks = scores.argsort(descending=True, stable=True).argsort()
            is_kept = ranks < real.sum(1, keepdim=True) // 2
            biases[module] = torch.where(is_kept, 0.0, -1e30)
        return out, weights

    def wrapped_look_up(*arguments):
        return functools.partial(attend, look_up(*arguments))

    with mock.patch.object(transformers.AttentionInterface, "get_interface", wrapped_look_up):
        yield
