"""Draws the README's chart from the JSON of cuda_gdn.py."""

import argparse
import json
from pathlib import Path

import matplotlib.pyplot as plt

LABELS = {
    "decode": "Decode",
    "verify4": "Verify 4 tokens",
    "verify8": "Verify 8 tokens",
    "decode-b32": "Decode, batch 32",
    "round-b32": "Round of 4, batch 32",
    "chunked2048": "Prefill, 2048 tokens",
    "chunked8192": "Prefill, 8192 tokens",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("chart", type=Path)
    options = parser.parse_args()
    results = json.loads(options.results.read_text())
    rows = {row["case"]: row for row in results["rows"]}
    speed_ups = {label: rows[case]["speed-up"] for case, label in LABELS.items() if case in rows}

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "deltafold"})
    figure, axes = plt.subplots(figsize=(7, 2.9), layout="constrained")
    bars = axes.barh(list(speed_ups), list(speed_ups.values()), color="#2a6f97")
    axes.bar_label(bars, fmt="%.1f\N{MULTIPLICATION SIGN}", padding=3)
    axes.axvline(1, color="black", linestyle=":", linewidth=1)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel(f"Speed of the whole layer, with FLA's as 1 ({results['machine']}, bf16)")
    figure.savefig(options.chart, metadata={"Date": None})


if __name__ == "__main__":
    main()
