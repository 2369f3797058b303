"""Prints a chat model's answer as it comes. The tokeniser is transformers'; the model is ours."""

import argparse

from tokenizers.decoders import DecodeStream
from transformers import AutoTokenizer

import kernelserve
from kernelserve.models import Decoder

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("question", nargs="?", default="What is the capital of France?")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="or a folder")
parser.add_argument("--tokens", type=int, default=128, help="the most to generate")
parser.add_argument("--temperature", type=float, default=0)
args = parser.parse_args()

tokeniser = AutoTokenizer.from_pretrained(args.model)
chat = [{"role": "user", "content": args.question}]
prompt = tokeniser.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
text = DecodeStream(skip_special_tokens=True)

with kernelserve.connect() as ks:
    capacity = len(prompt) + args.tokens
    model = Decoder.from_pretrained(args.model, client=ks, batch=1, capacity=capacity)
    for (token,) in model.stream([prompt], temperature=args.temperature):
        print(text.step(tokeniser.backend_tokenizer, token) or "", end="", flush=True)
    print()
