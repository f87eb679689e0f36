"""What models compute once PEFT has merged an adapter in: `python -m tests.reference.make_adapters`.

Needs torch, transformers, peft and ml_dtypes, which the tests themselves do not.
"""

import json
import tempfile
from pathlib import Path

import numpy as np
import peft
import torch
import transformers
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSeq2SeqLM

from tests.reference import FOLDER, reference
from tests.support.adapters import CASES, write_case
from tests.support.checkpoints import write_checkpoint

REAL = {
    "smollm2": ("HuggingFaceTB/SmolLM2-135M-Instruct", AutoModelForCausalLM),
    "gpt2": ("openai-community/gpt2", AutoModelForCausalLM),
    "minilm": ("sentence-transformers/all-MiniLM-L6-v2", AutoModel),
    "t5-small": ("google-t5/t5-small", AutoModelForSeq2SeqLM),
}


def merged(name, folder):
    kind = name.removeprefix("generated-")
    source, loader = REAL.get(name) or (write_checkpoint(folder / "base", kind), AutoModelForCausalLM)
    base = loader.from_pretrained(source, dtype=torch.float32)
    return (
        peft.PeftModel.from_pretrained(base, write_case(folder / "adapter", name)).merge_and_unload().eval()
    )


def computed(name, model):
    """An encoder's mean vector; some logprobs of T5's first token; else those of the prompt."""
    known = reference(name)
    if name == "minilm":
        return model(torch.tensor([known["token_ids"]["Hello, world!"]])).last_hidden_state[0].mean(0)
    tokens = torch.tensor([known["prompt_tokens"]])
    if name == "t5-small":
        return (
            model(tokens, decoder_input_ids=torch.tensor([[0]]))
            .logits[0, 0]
            .log_softmax(-1)[known["logit_ids"]]
        )
    return model(tokens).logits[0, :-1].log_softmax(-1).gather(1, tokens[0, 1:, None])[:, 0]


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    values = {"made_with": {module.__name__: module.__version__ for module in (torch, transformers, peft)}}
    for case in CASES:
        with tempfile.TemporaryDirectory() as scratch:
            result = computed(case, merged(case, Path(scratch)))
        values[case] = np.round(np.asarray(result, np.float64), 5).tolist()
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in values.items())
    (FOLDER / "adapters.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
