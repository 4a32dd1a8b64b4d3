"""Ready rules from one family of models to another."""

import re
from collections.abc import Callable
from dataclasses import dataclass

import torch

from expt.ckpt.initial import Rule
from expt.ckpt.pretrained.keys import Item, Keys
from expt.errors import DataError

_PROJECTIONS = ("query", "key", "value")


@dataclass(frozen=True)
class RuleSet:
    convert: Callable[[Keys], None]
    warning: str | None = None


def _rules(*pairs: tuple[str, str | None]) -> list[Rule]:
    return [Rule(re.compile(pattern), replacement) for pattern, replacement in pairs]


_BERT_TO_VIT = _rules(
    (r"^bert\.", ""),
    (r"^(embeddings|pooler|cls|classifier|qa_outputs)\.", None),
    (r"^encoder\.layer\.(\d+)\.", r"blocks.\1."),
    (r"LayerNorm\.gamma$", "LayerNorm.weight"),
    (r"LayerNorm\.beta$", "LayerNorm.bias"),
    (r"\.attention\.output\.dense\.", ".attn.proj."),
    (r"\.attention\.output\.LayerNorm\.", ".norm1."),
    (r"\.intermediate\.dense\.", ".mlp.fc1."),
    (r"\.output\.dense\.", ".mlp.fc2."),
    (r"\.output\.LayerNorm\.", ".norm2."),
)
_VIT_TO_REVERSIBLE = _rules(
    (r"^encoder\.", ""),
    (r"(^|\.)(blocks\.\d+)\.(norm1|attn)\.", r"\1\2.inv_block.Fm.\3."),
    (r"(^|\.)(blocks\.\d+)\.(norm2|mlp)\.", r"\1\2.inv_block.Gm.\3."),
)


def _fuse_attention(keys: Keys) -> None:
    items: list[tuple[str | None, Item]] = []
    for name, item in keys.items.items():
        found = re.fullmatch(r"(.*)\.attention\.self\.(query|key|value)\.(weight|bias)", name)
        if found is None:
            items.append((name, item))
            continue
        block, projection, kind = found.groups()
        parts = [part for each in _PROJECTIONS if (part := keys.items.get(f"{block}.attention.self.{each}.{kind}"))]
        if len(parts) < len(_PROJECTIONS) or len({part.value.shape for part in parts}) > 1:
            raise DataError(
                f"{item.sources[0]} is not one of a query, key and value of one shape, so they cannot be fused. "
                "Check that the file holds a whole BERT."
            )
        if projection == "query":
            fused = Item(torch.cat([part.value for part in parts]), tuple(part.sources[0] for part in parts), True)
            items.append((f"{block}.attn.qkv.{kind}", fused))
    keys.replace(items)


def _bert_to_vit(keys: Keys) -> None:
    keys.apply(_BERT_TO_VIT)
    _fuse_attention(keys)


RULE_SETS = {
    "bert_to_vit": RuleSet(
        _bert_to_vit,
        "BERT normalises after attention and the MLP, and a ViT before them. The blocks hold BERT's weights but do "
        "not compute BERT's function: fine-tune them.",
    ),
    "vit_to_reversible": RuleSet(lambda keys: keys.apply(_VIT_TO_REVERSIBLE)),
}
