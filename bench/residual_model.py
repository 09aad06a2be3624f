"""A patched qwen4_exp model against the stock one: real width, 4 layers and 16 experts, seeded."""

import torch

from harness import parser_for, report
from model import measure
from residual_peer import RANK, STREAMS, TOP_K, WIDTH, seed_mixer
from seeded import relative_error
from seeded_models import build_model, patched_twin, use_reference_kernels

SETTINGS = {
    "model_type": "qwen4_exp_text",
    "vocab_size": 8192,
    "hidden_size": WIDTH,
    "hc_count": STREAMS,
    "hc_lowrank": RANK,
    "num_hidden_layers": 4,
    "linear_num_value_heads": 48,
    "output_gate_type": "sigmoid",
    "num_experts": 16,
    "num_experts_per_tok": TOP_K,
    "ple_layer_ids": [2],
    "ngram_vocab_size_base": 1009,
    "eos_token_id": 1,
    "indexer_n_heads": 4,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 256,
    "indexer_budget": 2048,
    "indexer_compress_ratio": 4,
}
LOGIT_BOUND = 1e-4  # relative L2, in float32


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--dtypes", nargs="+", choices=["float32", "bfloat16"], default=["float32"])
    parser.add_argument("--prompt-tokens", type=int, default=512)
    parser.add_argument("--new-tokens", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()

    use_reference_kernels()
    torch.set_grad_enabled(False)
    torch.backends.cudnn.allow_tf32 = False
    stock = build_model(SETTINGS, options.device)
    stock.generation_config.eos_token_id = None
    for module in stock.modules():
        if hasattr(module, "hc_norm"):
            seed_mixer(module)
    prompt = torch.randint(2, 8192, (1, options.prompt_tokens)).to(options.device)
    exact = stock(prompt[:, :64]).logits
    rows = []
    for dtype in sorted(options.dtypes, reverse=True):  # float32 before any rounding
        stock.to(getattr(torch, dtype))
        errors = [
            relative_error(model(prompt[:, :64]).logits, exact)
            for model in (stock, patched_twin(stock))
        ]
        if dtype == "float32" and not errors[1] < LOGIT_BOUND:
            raise SystemExit(f"the logits differ by {errors[1]:.2g} in float32")
        timed = measure(stock, prompt, options.new_tokens, options.rounds)
        rows += [
            {**row, "logits from stock float32": f"{error:.1e}"}
            for row, error in zip(timed, errors, strict=True)
        ]
    title = f"Tokens a second, {options.prompt_tokens} in and {options.new_tokens} out"
    report(title, options.device, rows, options.json)


if __name__ == "__main__":
    main()
