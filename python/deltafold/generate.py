"""Streams text from a Qwen hybrid model running on deltafold, and prints its speed."""

import argparse
import sys
import time
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer

import deltafold


class _TimedStreamer(TextStreamer):  # type: ignore[misc]
    """Prints the text, and notes when each round's tokens arrive."""

    def __init__(self, tokenizer: Any) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.arrivals: list[tuple[float, int]] = []  # the first is the prompt

    def put(self, value: Tensor) -> None:
        self.arrivals.append((time.perf_counter(), value.numel()))
        super().put(value)


def _report(arrivals: list[tuple[float, int]], tokens_read: int, drafting: bool) -> str:
    (started, prompt), *rounds = arrivals
    (first_time, first_count), (last_time, _) = rounds[0], rounds[-1]
    new = sum(count for _, count in rounds)
    lines = [f"prompt: {prompt} tokens, {prompt / (first_time - started):.1f} tokens/s"]
    if len(rounds) > 1:
        rate = (new - first_count) / (last_time - first_time)
        lines.append(f"output: {new} tokens, {rate:.1f} tokens/s")
    if drafting:
        # Each round yields one token of the model's own, which the next round reads.
        accepted, drafted = new - len(rounds), tokens_read - prompt - (len(rounds) - 1)
        share = f" ({accepted / drafted:.0%})" if drafted else ""
        lines.append(f"drafts: {accepted} of {drafted} tokens accepted{share}")
    return "\n".join(lines)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m deltafold.generate", description=__doc__)
    parser.add_argument("model", help="a Hugging Face hub name or a folder")
    parser.add_argument("prompt")
    parser.add_argument("--max-new-tokens", type=int, default=256, metavar="N")
    parser.add_argument(
        "--draft", type=int, default=0, metavar="N", help="draft N tokens a round by prompt lookup"
    )
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument(
        "--dtype",
        choices=["auto", "float32", "bfloat16", "float16"],
        default="auto",
        help="auto is the checkpoint's",
    )
    parser.add_argument("--raw", action="store_true", help="do not apply the chat template")
    parser.add_argument("--stock", action="store_true", help="run without deltafold, to compare")
    return parser


def _generate(options: argparse.Namespace) -> None:
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    if tokenizer.chat_template and not options.raw:
        chat = [{"role": "user", "content": options.prompt}]
        inputs = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt"
        )
    else:
        inputs = tokenizer(options.prompt, return_tensors="pt")
    if inputs["input_ids"].numel() == 0:
        raise ValueError("the prompt has no tokens")

    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=options.dtype)
    if not options.stock:
        deltafold.patch(model, max_rollback=max(options.draft, 1))
    model.to(options.device)

    lengths_read: list[int] = []
    model.get_input_embeddings().register_forward_pre_hook(
        lambda _, arguments: lengths_read.append(arguments[0].numel())
    )
    streamer = _TimedStreamer(tokenizer)
    model.generate(
        **inputs.to(options.device),
        do_sample=False,
        max_new_tokens=options.max_new_tokens,
        prompt_lookup_num_tokens=options.draft or None,
        streamer=streamer,
    )
    print(_report(streamer.arrivals, sum(lengths_read), options.draft > 0), file=sys.stderr)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = _parser()
    options = parser.parse_args(arguments)
    if options.max_new_tokens < 1 or options.draft < 0:
        parser.error("--max-new-tokens must be at least 1, and --draft at least 0")
    try:
        _generate(options)
    except (OSError, ValueError) as error:
        parser.exit(1, f"error: {error}\n")


if __name__ == "__main__":
    main()
