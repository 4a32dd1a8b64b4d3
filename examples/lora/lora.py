"""A LoRA adapter that teaches DistilGPT-2 the style of Python's language reference."""

import re
from pydoc_data.topics import topics

import peft
import transformers

import expt


def adapted(base: str, rank: int = 4):
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    return peft.get_peft_model(model, peft.LoraConfig(r=rank, task_type="CAUSAL_LM", fan_in_fan_out=True))


def paragraphs(base: str, tokens: int = 48, held_out: int = 64):
    """The reference comes with Python. Its topics overlap, so each paragraph is taken once."""
    found = (" ".join(part.split()) for topic in topics.values() for part in re.split(r"\n\s*\n", topic))
    texts = list(dict.fromkeys(text for text in found if len(text) > 80))
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    tokenizer.pad_token = tokenizer.eos_token
    samples = [tokenizer(text, truncation=True, max_length=tokens) for text in texts]
    pad = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    return expt.Splits(samples[held_out:], val=samples[:held_out], collate=pad)
