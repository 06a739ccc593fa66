"""Published architectures with random weights, and the sizes at which they are measured."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn


@dataclass(frozen=True)
class Case:
    """A spec such as ``"b t:ids"`` or ``"b 3 h w"`` describes one input."""

    build: Callable[[], nn.Module]
    specs: tuple[str, ...]
    example: dict[str, int]
    other: dict[str, int]  # latency is taken at these sizes

    def model(self) -> nn.Module:
        torch.manual_seed(0)
        return self.build().eval()

    @property
    def names(self) -> list[str]:
        return [f"in{index}" for index in range(len(self.specs))]

    @property
    def axes(self) -> list[dict[int, str]]:
        return [{i: d for i, d in enumerate(_dims(s)) if not d.isdigit()} for s in self.specs]

    @property
    def options(self) -> dict:
        return {"input_names": self.names, "dynamic_axes": dict(zip(self.names, self.axes))}

    def inputs(self, sizes: dict[str, int]) -> tuple[torch.Tensor, ...]:
        torch.manual_seed(1)
        shapes = [[int(d) if d.isdigit() else sizes[d] for d in _dims(s)] for s in self.specs]
        return tuple(
            torch.randint(0, 10, shape) if spec.endswith(":ids") else torch.randn(shape)
            for spec, shape in zip(self.specs, shapes)
        )


def _dims(spec: str) -> list[str]:
    return spec.partition(":")[0].split()


def _architecture(name: str, **config) -> nn.Module:
    import transformers

    kind = getattr(transformers, name)
    return kind(kind.config_class(**config))


class Bert(nn.Module):
    def __init__(self, name="BertModel", **config):
        super().__init__()
        self.net = _architecture(name, **config)

    def forward(self, ids, mask):
        return self.net(input_ids=ids, attention_mask=mask.clamp(max=1)).last_hidden_state


class LlamaStep(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = _architecture(
            "LlamaForCausalLM",
            hidden_size=576,
            intermediate_size=1536,
            num_hidden_layers=30,
            vocab_size=49152,
            num_attention_heads=9,
            num_key_value_heads=3,
            tie_word_embeddings=True,
        )

    def forward(self, ids, *past):
        from transformers import DynamicCache

        cache = DynamicCache(config=self.net.config)
        for layer, (keys, values) in enumerate(zip(past[::2], past[1::2])):
            cache.update(keys, values, layer)
        mask = torch.ones_like(torch.cat([past[0][:, 0, :, 0], ids], 1), dtype=torch.long)
        out = self.net(input_ids=ids, attention_mask=mask, past_key_values=cache, use_cache=True)
        return out.logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))


class T5(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = _architecture("T5Model")

    def forward(self, source, target):
        return self.net(source, decoder_input_ids=target, use_cache=False).last_hidden_state


class Vision(nn.Module):
    def __init__(self, name, output):
        super().__init__()
        self.net, self.output = _architecture(name), output

    def forward(self, image):
        return getattr(self.net(image), self.output)


CASES = {
    "BertBase": Case(Bert, ("b t:ids",) * 2, dict(b=2, t=16), dict(b=1, t=32)),
    "MiniLM": Case(
        lambda: Bert(hidden_size=384, num_hidden_layers=6, intermediate_size=1536),
        ("b t:ids",) * 2,
        dict(b=2, t=16),
        dict(b=1, t=12),
    ),
    "Llama135MDecodeStep": Case(
        LlamaStep, ("b t:ids", *["b 3 s 64"] * 60), dict(b=2, t=3, s=9), dict(b=1, t=1, s=512)
    ),
    "T5Small": Case(T5, ("b s:ids", "b t:ids"), dict(b=2, s=9, t=6), dict(b=1, s=24, t=8)),
    "ResNet50": Case(
        lambda: Vision("ResNetModel", "pooler_output"),
        ("b 3 h w",),
        dict(b=2, h=96, w=128),
        dict(b=1, h=224, w=224),
    ),
    "SegFormerB0": Case(
        lambda: Vision("SegformerForSemanticSegmentation", "logits"),
        ("b 3 h w",),
        dict(b=2, h=96, w=128),
        dict(b=1, h=128, w=128),
    ),
}
