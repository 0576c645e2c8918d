"""Tiny random text checkpoints, written by transformers so that it can also say what they compute."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}{{ eos_token }}\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
QUESTIONS = (
    "What is the capital of France?",
    "Write a short story about a potter who fires a kiln for the first time.",
    "Explain, step by step, how to compute 17 * 23.",
    "Write a Python function that reverses a linked list.",
    "Traduis « il pleut à Zürich » en anglais, puis explique chaque mot. 🌧",
)


def write_checkpoint(folder, model_type, **overrides):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    bytewise = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, []))
    bytewise.pre_tokenizer, bytewise.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    bytewise.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=bytewise, eos_token="<|im_end|>")
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)

    # The heads do not add up to the width, no size is a power of two, and the vocabulary outgrows the tokenizer.
    sizes = {"hidden_size": 48, "intermediate_size": 88, "num_hidden_layers": 3, "vocab_size": 270}
    heads = {"num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 12}
    rest = {"max_position_embeddings": 512, "eos_token_id": 257, "bos_token_id": None, "initializer_range": 0.2}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **sizes | heads | rest | overrides)
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.dim() == 1:  # gains start as ones and biases as zeros, which would hide a mix-up
                parameter += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return folder


class Reference:
    def __init__(self, name):
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        self.model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)

    def prompt(self, question, system=None):
        messages = [{"role": "system", "content": system}] if system else []
        messages.append({"role": "user", "content": question})
        return self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")[
            "input_ids"
        ][0]

    def greedy(self, prompt, count, **options):
        """`count` tokens, going on through any stop token."""
        mask = torch.ones_like(prompt)[None]
        options = {"do_sample": False, "max_new_tokens": count, "eos_token_id": None, "pad_token_id": 0} | options
        return self.model.generate(prompt[None], attention_mask=mask, **options)[0, len(prompt) :]
